-- Generated from the migrations by `python -m decklog.migrations`. Do not edit.

CREATE TABLE schema_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT schema_version_pkc PRIMARY KEY (version_num)
);

CREATE TABLE "cluster_names" (
	name TEXT NOT NULL, 
	uid TEXT, 
	pruned_until DOUBLE, 
	pruned_position BIGINT, reconciles_pruned_until DOUBLE, 
	PRIMARY KEY (name)
);

CREATE TABLE positions (
	cluster TEXT NOT NULL, 
	stream TEXT NOT NULL, 
	base BIGINT NOT NULL, 
	epoch TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	stored_at DOUBLE NOT NULL, 
	PRIMARY KEY (cluster, stream, base)
);

CREATE TABLE contents (
	id INTEGER NOT NULL, 
	cluster TEXT NOT NULL, 
	digest BLOB NOT NULL, 
	body BLOB NOT NULL, 
	PRIMARY KEY (id)
);

CREATE INDEX contents_by_digest ON contents (digest);

CREATE TABLE objects (
	id INTEGER NOT NULL, 
	cluster TEXT NOT NULL, 
	api_group TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	namespace TEXT NOT NULL, 
	name TEXT NOT NULL, 
	remote TEXT NOT NULL, 
	PRIMARY KEY (id)
);

CREATE INDEX objects_by_name ON objects (cluster, kind, name, namespace);

CREATE TABLE feeds (
	id INTEGER NOT NULL, 
	cluster TEXT NOT NULL, 
	api_group TEXT NOT NULL, 
	version TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	plural TEXT NOT NULL, 
	namespaced BOOLEAN NOT NULL, 
	namespace TEXT NOT NULL, 
	names TEXT NOT NULL, 
	listing BIGINT, 
	whole_listing BIGINT, 
	listed_position BIGINT, 
	listed_at DOUBLE, 
	seen_position BIGINT, 
	seen_at DOUBLE, watched_at DOUBLE, filter TEXT DEFAULT '' NOT NULL, 
	PRIMARY KEY (id)
);

CREATE TABLE listing_pages (
	feed INTEGER NOT NULL, 
	position BIGINT NOT NULL, 
	entries BLOB NOT NULL, 
	PRIMARY KEY (feed, position)
);

CREATE TABLE events (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	cluster TEXT NOT NULL, 
	feed INTEGER NOT NULL, 
	object BIGINT NOT NULL, 
	position BIGINT NOT NULL, 
	at DOUBLE NOT NULL, 
	type TEXT NOT NULL, 
	listed BOOLEAN NOT NULL, 
	resource_version TEXT NOT NULL, 
	digest BLOB NOT NULL
);

CREATE INDEX events_by_object ON events (object, id);

CREATE INDEX events_by_time ON events (feed, at);

CREATE TABLE reconciles (
	serial INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	cluster TEXT NOT NULL, 
	id TEXT NOT NULL, 
	controller TEXT NOT NULL, 
	object BIGINT NOT NULL, 
	worker TEXT NOT NULL, 
	started DOUBLE NOT NULL, 
	duration DOUBLE NOT NULL, 
	outcome TEXT NOT NULL, 
	"trigger" TEXT NOT NULL, 
	reads INTEGER NOT NULL, 
	writes INTEGER NOT NULL, 
	error TEXT NOT NULL, 
	throttled TEXT NOT NULL, 
	shadow BOOLEAN NOT NULL, 
	fingerprint BIGINT, 
	repeats BIGINT NOT NULL, 
	repeated_at DOUBLE, 
	record BLOB NOT NULL
, version TEXT DEFAULT '' NOT NULL, webhook TEXT DEFAULT '' NOT NULL, username TEXT DEFAULT '' NOT NULL, patched BOOLEAN DEFAULT 0 NOT NULL, dry_run BOOLEAN DEFAULT 0 NOT NULL, pack BIGINT);

CREATE UNIQUE INDEX reconciles_by_id ON reconciles (id, cluster);

CREATE INDEX reconciles_by_object ON reconciles (object, started);

CREATE INDEX reconciles_by_time ON reconciles (cluster, started);

CREATE INDEX reconciles_not_ok ON reconciles (cluster, started) WHERE outcome <> 'ok';

CREATE INDEX reconciles_throttled ON reconciles (cluster, started) WHERE throttled <> '';

CREATE TABLE writes (
	reconcile BIGINT NOT NULL, 
	sequence INTEGER NOT NULL, 
	object BIGINT NOT NULL, 
	at DOUBLE NOT NULL, 
	verb TEXT NOT NULL, 
	subresource TEXT NOT NULL, 
	outcome TEXT NOT NULL, 
	answer INTEGER, resource_version TEXT, 
	PRIMARY KEY (reconcile, sequence)
)
 WITHOUT ROWID

;

CREATE INDEX writes_by_object ON writes (object, at);

CREATE TABLE activity (
	cluster TEXT NOT NULL, 
	minute BIGINT NOT NULL, 
	controller TEXT NOT NULL, 
	worker TEXT NOT NULL, 
	outcome TEXT NOT NULL, 
	passes BIGINT NOT NULL, 
	writes BIGINT NOT NULL, 
	duration DOUBLE NOT NULL, 
	longest DOUBLE NOT NULL, 
	waited DOUBLE NOT NULL, repeats BIGINT DEFAULT '0' NOT NULL, 
	PRIMARY KEY (cluster, minute, controller, worker, outcome)
)
 WITHOUT ROWID

;

CREATE TABLE gaps (
	id INTEGER NOT NULL, 
	cluster TEXT NOT NULL, 
	stream TEXT NOT NULL, 
	feed INTEGER, 
	since DOUBLE, 
	until DOUBLE, 
	since_position BIGINT, 
	until_position BIGINT, 
	reason TEXT NOT NULL, 
	PRIMARY KEY (id)
);

CREATE INDEX gaps_by_time ON gaps (cluster, until);

CREATE TABLE quota_tenants (
	cluster TEXT NOT NULL, 
	tenant TEXT NOT NULL, 
	uid TEXT NOT NULL, 
	generation BIGINT NOT NULL, 
	controller TEXT NOT NULL, 
	object BIGINT NOT NULL, 
	gone BOOLEAN NOT NULL, 
	at DOUBLE NOT NULL, 
	epoch TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	PRIMARY KEY (cluster, tenant)
);

CREATE INDEX quota_tenants_by_object ON quota_tenants (object);

CREATE TABLE quota_usage (
	id INTEGER NOT NULL, 
	cluster TEXT NOT NULL, 
	tenant TEXT NOT NULL, 
	item INTEGER NOT NULL, 
	resource TEXT NOT NULL, 
	namespace TEXT NOT NULL, 
	used TEXT NOT NULL, 
	hard TEXT NOT NULL, 
	since DOUBLE NOT NULL, 
	until DOUBLE, 
	reconcile TEXT NOT NULL, 
	PRIMARY KEY (id)
);

CREATE VIEW decklog_quota_history AS 
            SELECT cluster, tenant, item, resource, NULLIF(namespace, '') AS namespace, used, hard,
                strftime('%Y-%m-%d %H:%M:%f', since, 'unixepoch') AS synced_at, strftime('%Y-%m-%d %H:%M:%f', until, 'unixepoch') AS replaced_at, reconcile
            FROM quota_usage;

CREATE VIEW decklog_quota AS 
            SELECT cluster, tenant, item, resource, NULLIF(namespace, '') AS namespace, used, hard,
                strftime('%Y-%m-%d %H:%M:%f', since, 'unixepoch') AS synced_at, reconcile
            FROM quota_usage WHERE until IS NULL;

CREATE VIEW decklog_gaps AS 
            SELECT g.cluster, g.stream, f.api_group, f.kind, strftime('%Y-%m-%d %H:%M:%f', g.since, 'unixepoch') AS started_at,
                strftime('%Y-%m-%d %H:%M:%f', g.until, 'unixepoch') AS ended_at, g.reason
            FROM gaps g LEFT JOIN feeds f ON f.id = g.feed;

CREATE VIEW decklog_writes AS 
            SELECT r.cluster, r.id AS reconcile, w.sequence, r.controller, strftime('%Y-%m-%d %H:%M:%f', w.at, 'unixepoch') AS written_at,
                w.verb, o.api_group, o.kind, o.namespace, o.name, w.subresource,
                NULLIF(o.remote, '') AS remote_cluster, w.outcome, w.resource_version,
                NULLIF(r.version, '') AS controller_version
            FROM writes w JOIN reconciles r ON r.serial = w.reconcile JOIN objects o ON o.id = w.object;

CREATE TABLE audit_logs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	cluster TEXT NOT NULL, 
	since DOUBLE NOT NULL, 
	until DOUBLE NOT NULL, 
	confirmed BIGINT NOT NULL, 
	likely BIGINT NOT NULL, 
	unlikely BIGINT NOT NULL, 
	contradicted BIGINT NOT NULL, 
	is_foreign BOOLEAN NOT NULL
);

CREATE TABLE audit_requests (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	cluster TEXT NOT NULL, 
	fingerprint BLOB NOT NULL, 
	target BIGINT NOT NULL, 
	log BIGINT NOT NULL, 
	evidence INTEGER NOT NULL, 
	audit_id TEXT NOT NULL, 
	received DOUBLE NOT NULL, 
	completed DOUBLE NOT NULL, 
	action TEXT NOT NULL, 
	api_group TEXT NOT NULL, 
	resource TEXT NOT NULL, 
	namespace TEXT NOT NULL, 
	name TEXT NOT NULL, 
	username TEXT NOT NULL, 
	impersonated TEXT NOT NULL, 
	source_ip TEXT NOT NULL, 
	user_agent TEXT NOT NULL, 
	manager TEXT, 
	succeeded BOOLEAN NOT NULL, 
	uid TEXT NOT NULL, 
	version_before TEXT NOT NULL, 
	version_after TEXT NOT NULL
);

CREATE UNIQUE INDEX audit_requests_by_fingerprint ON audit_requests (fingerprint);

CREATE INDEX audit_requests_by_target ON audit_requests (target, completed);

CREATE INDEX audit_requests_by_time ON audit_requests (cluster, completed);

CREATE TABLE audit_backlog (
	cluster TEXT NOT NULL, 
	api_group TEXT NOT NULL, 
	resource TEXT NOT NULL, 
	namespace TEXT NOT NULL, 
	name TEXT NOT NULL, 
	since DOUBLE NOT NULL, 
	until DOUBLE NOT NULL, 
	after_event BIGINT, 
	PRIMARY KEY (cluster, api_group, resource, namespace, name)
)
 WITHOUT ROWID

;

CREATE TABLE audit_progress (
	cluster TEXT NOT NULL, 
	event BIGINT NOT NULL, 
	PRIMARY KEY (cluster)
);

CREATE TABLE event_authors (
	event INTEGER NOT NULL, 
	cluster TEXT NOT NULL, 
	at DOUBLE NOT NULL, 
	fitting_requests INTEGER NOT NULL, 
	username TEXT, 
	impersonated TEXT, 
	audit_id TEXT, 
	source_ip TEXT, 
	user_agent TEXT, 
	PRIMARY KEY (event)
);

CREATE VIEW decklog_events AS
        SELECT e.cluster, e.id, strftime('%Y-%m-%d %H:%M:%f', e.at, 'unixepoch') AS seen_at, e.type, o.api_group, o.kind, o.namespace, o.name,
            e.resource_version, lower(hex(e.digest)) AS digest, e.listed, a.username, a.impersonated, a.audit_id,
            a.source_ip, a.user_agent, COALESCE(a.fitting_requests, 0) AS fitting_requests
        FROM events e JOIN objects o ON o.id = e.object LEFT JOIN event_authors a ON a.event = e.id;

CREATE VIEW decklog_reconciles AS 
            SELECT r.cluster, r.id, r.controller, o.api_group, o.kind, o.namespace, o.name, r.worker,
                strftime('%Y-%m-%d %H:%M:%f', r.started, 'unixepoch') AS started_at, r.duration AS seconds, r.outcome,
                r."trigger" AS triggered_by, r.reads, r.writes, NULLIF(r.error, '') AS error,
                NULLIF(r.throttled, '') AS hot_loop, r.shadow, r.repeats,
                strftime('%Y-%m-%d %H:%M:%f', r.repeated_at, 'unixepoch') AS repeated_at, NULLIF(r.version, '') AS controller_version
            FROM reconciles r JOIN objects o ON o.id = r.object WHERE r.webhook = '';

CREATE VIEW decklog_reviews AS 
            SELECT r.cluster, r.id, r.controller, r.webhook, o.api_group, o.kind, o.namespace, o.name,
                r."trigger" AS operation, NULLIF(r.username, '') AS username, r.dry_run, r.worker,
                strftime('%Y-%m-%d %H:%M:%f', r.started, 'unixepoch') AS started_at, r.duration AS seconds, r.outcome, r.patched,
                NULLIF(r.error, '') AS error, r.shadow, NULLIF(r.version, '') AS controller_version
            FROM reconciles r JOIN objects o ON o.id = r.object WHERE r.webhook <> '';

CREATE TABLE sparse_periods (
	id INTEGER NOT NULL, 
	cluster TEXT NOT NULL, 
	feed INTEGER NOT NULL, 
	since DOUBLE NOT NULL, 
	until DOUBLE, 
	since_position BIGINT NOT NULL, 
	until_position BIGINT, 
	PRIMARY KEY (id)
);

CREATE TABLE carried_over (
	period INTEGER NOT NULL, 
	object BIGINT NOT NULL, 
	PRIMARY KEY (period, object)
)
 WITHOUT ROWID

;

CREATE TABLE listed_objects (
	feed INTEGER NOT NULL, 
	object BIGINT NOT NULL, 
	PRIMARY KEY (feed, object)
)
 WITHOUT ROWID

;

CREATE VIEW decklog_sparse AS
        SELECT p.cluster, f.api_group, f.kind, f.namespace,
            strftime('%Y-%m-%d %H:%M:%f', p.since, 'unixepoch') AS started_at, strftime('%Y-%m-%d %H:%M:%f', p.until, 'unixepoch') AS ended_at, NULL AS feed_filter
        FROM sparse_periods p JOIN feeds f ON f.id = p.feed
        UNION ALL
        SELECT cluster, api_group, kind, namespace, strftime('%Y-%m-%d %H:%M:%f', listed_at, 'unixepoch'), NULL, "filter"
        FROM feeds WHERE "filter" <> '' AND listed_at IS NOT NULL;

CREATE TABLE packs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	cluster TEXT NOT NULL, 
	contents INTEGER NOT NULL, 
	body BLOB NOT NULL
);

CREATE TABLE packed_contents (
	"key" BIGINT NOT NULL, 
	pack BIGINT NOT NULL, 
	PRIMARY KEY ("key", pack)
)
 WITHOUT ROWID

;

CREATE TABLE controller_totals (
	id INTEGER NOT NULL, 
	cluster TEXT NOT NULL, 
	controller TEXT NOT NULL, 
	listed BIGINT NOT NULL, 
	passes BIGINT NOT NULL, 
	failures BIGINT NOT NULL, 
	conflicts BIGINT NOT NULL, 
	writes BIGINT NOT NULL, 
	duration DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);

CREATE UNIQUE INDEX controller_totals_by_name ON controller_totals (cluster, controller);

CREATE TABLE key_totals (
	controller BIGINT NOT NULL, 
	object BIGINT NOT NULL, 
	listed BIGINT NOT NULL, 
	passes BIGINT NOT NULL, 
	failures BIGINT NOT NULL, 
	conflicts BIGINT NOT NULL, 
	writes BIGINT NOT NULL, 
	duration DOUBLE NOT NULL, 
	longest DOUBLE NOT NULL, 
	PRIMARY KEY (controller, object)
)
 WITHOUT ROWID

;

CREATE INDEX key_totals_by_longest ON key_totals (controller, longest, object);

CREATE INDEX key_totals_by_passes ON key_totals (controller, passes, object) WHERE passes > 1;

CREATE INDEX key_totals_by_failures ON key_totals (controller, failures, object) WHERE failures > 0;

CREATE TABLE spans (
	cluster TEXT NOT NULL, 
	facet TEXT NOT NULL, 
	block BIGINT NOT NULL, 
	low DOUBLE NOT NULL, 
	high DOUBLE NOT NULL, 
	PRIMARY KEY (cluster, facet, block)
)
 WITHOUT ROWID

;

CREATE INDEX quota_usage_by_tenant ON quota_usage (cluster, tenant, until, since);

INSERT INTO "schema_version" VALUES('0006');
