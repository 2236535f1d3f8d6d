# Prometheus rules for one installation, whose parts are all scraped as the job "decklog".
groups:
  - name: decklog
    rules:
      - alert: DecklogNoWatcher
        expr: absent(decklog_watcher_active{job="decklog"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No watcher is active, so changes go unseen."}
      - alert: DecklogNoWorker
        expr: absent(decklog_partitions{job="decklog"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No worker is running."}
      - alert: DecklogKeysWithoutOwner
        expr: sum by (job, controller) (decklog_partitions{job="decklog"}) < 240
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Some objects of {{ $labels.controller }} are not being reconciled."}
      - alert: DecklogCacheStale
        expr: decklog_stale_seconds{job="decklog"} > 120
        labels: {severity: critical}
        annotations: {summary: "A worker has no current view of the cluster."}
      - alert: DecklogNotReady
        expr: decklog_ready{job="decklog"} == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A part cannot do its work. Its /readyz says why."}
      - alert: DecklogNoRecorder
        expr: absent(decklog_recorder_backlog_messages{job="decklog"})
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Nothing is being recorded, and work stops when the streams are full."}
      - alert: DecklogRecorderBehind
        expr: max by (job, stream) (decklog_recorder_backlog_messages{job="decklog"}) > 10000
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The recorder does not keep up."}
      - alert: DecklogHistoryGap
        expr: increase(decklog_recorder_gaps_total{job="decklog"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Messages were lost before they reached SQL."}
      - alert: DecklogBacklog
        expr: sum by (job, controller) (decklog_backlog{job="decklog"}) > 1000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The workers of {{ $labels.controller }} do not keep up."}
      - alert: DecklogKeysFailing
        expr: sum by (job, controller) (decklog_failing_keys{job="decklog"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Reconciles of {{ $labels.controller }} keep failing."}
      - alert: DecklogHotLoop
        expr: sum by (job, controller) (rate(decklog_hot_loop_passes_total{job="decklog"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.controller }} makes the same write again and again."}
