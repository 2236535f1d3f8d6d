BEGIN TRANSACTION;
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
	waited DOUBLE NOT NULL,
	PRIMARY KEY (cluster, minute, controller, worker, outcome)
)
 WITHOUT ROWID

;
INSERT INTO "activity" VALUES('default',28333333,'tenants','test','error',1,0,0.5,0.5,1.0);
INSERT INTO "activity" VALUES('default',28333333,'widgets','test','ok',1,2,0.25,0.25,0.0);
CREATE TABLE clusters (
	name TEXT NOT NULL,
	uid TEXT,
	pruned_until DOUBLE,
	pruned_position BIGINT,
	PRIMARY KEY (name)
);
INSERT INTO "clusters" VALUES('default',NULL,NULL,NULL);
CREATE TABLE contents (
	id INTEGER NOT NULL,
	cluster TEXT NOT NULL,
	digest BLOB NOT NULL,
	body BLOB NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "contents" VALUES(1,'default',X'A8B563BF8E4F4A9B7382C5D3D79EDA87',X'0120FE4D0200C861792E576964676173686F707569642D61347A65726F227D7D0FA0302DCC03103EC4F0012BC2125CA476C8BA42E88814CF443BA9D27FBD5EF498DD4A67B1D865850433F80A47774A');
INSERT INTO "contents" VALUES(2,'default',X'EB052448BC1A347DEA616FA5FD58CB51',X'01600F17F50100C87B6C6172676573686F707569642D33226C6F72656D20227D7D0B006797D2ED5C10C372610058410E6DF9809490D12DC8EEEA74A39C444B3901ED89B802');
INSERT INTO "contents" VALUES(3,'default',X'E21B0AF27BFD69D157AFF40FE30EAADD',X'0120FD550200C861792E576964676173686F707569642D6135326F6E65227D7D0FA01031CC03103EA4F4012BA212BC48E5907505A1ED380571B4772CEDCFEB05C777562287C52F2A2490C157383A5A02');
INSERT INTO "contents" VALUES(4,'default',X'9FE82C68D77E11265626E2094E063E41',X'01604B00150300B4027B6173686F7061792E576964677569642D61313030313937302D30312D30315430303A702D6F6E65227D7D110071E401B582013A4109C8045CE88D38F580F464D4791AA16203BB84174127C3F011AE603849D22DED6EA39C444B3901ED89B802');
INSERT INTO "contents" VALUES(5,'default',X'F40B127D892D059B090C390020158892',X'016021006D0200D861792E576964676173686F707569642D61313031326F6E65327D7D10A0302B540710BED3F2303A5A8827B850EDB05585A1ED9E4AE2D4DAA1B43FAF2C7A5C6725D258F462210219BCE2E8280F');
INSERT INTO "contents" VALUES(6,'default',X'2683C6E11965E123572FBA1570D69A95',X'01200F7900007B22707265666978223A22702D227D');
INSERT INTO "contents" VALUES(7,'default',X'ABABABABABABABABABABABABABABABAB',X'0120200101009FE82C68D77E11265626E2094E063E41EB052448BC1A347DEA616FA5FD58CB51');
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
INSERT INTO "events" VALUES(1,'default',1,-6639158691602623289,3,1700000000.0,'added',1,'4',X'A8B563BF8E4F4A9B7382C5D3D79EDA87');
INSERT INTO "events" VALUES(2,'default',2,5104781921831336007,6,1700000000.0,'added',1,'3',X'EB052448BC1A347DEA616FA5FD58CB51');
INSERT INTO "events" VALUES(3,'default',1,-6639158691602623289,7,1700000010.0,'modified',0,'5',X'E21B0AF27BFD69D157AFF40FE30EAADD');
INSERT INTO "events" VALUES(4,'default',2,-6244981677563747427,8,1700000011.0,'added',0,'100',X'9FE82C68D77E11265626E2094E063E41');
INSERT INTO "events" VALUES(5,'default',2,5104781921831336007,11,1700000012.0,'deleted',0,'3',X'EB052448BC1A347DEA616FA5FD58CB51');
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
	seen_at DOUBLE,
	PRIMARY KEY (id)
);
INSERT INTO "feeds" VALUES(1,'default','replay.example.com','v1','Widget','widgets',1,'','wd',NULL,1,3,1700000000.0,7,1700000010.0);
INSERT INTO "feeds" VALUES(2,'default','','v1','ConfigMap','configmaps',1,'','cm',NULL,4,6,1700000000.0,11,1700000012.0);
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
INSERT INTO "gaps" VALUES(1,'default','events',1,1700000010.0,NULL,7,NULL,'forbidden');
CREATE TABLE listing_pages (
	feed INTEGER NOT NULL,
	position BIGINT NOT NULL,
	entries BLOB NOT NULL,
	PRIMARY KEY (feed, position)
);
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
INSERT INTO "objects" VALUES(-6639158691602623289,'default','replay.example.com','Widget','shop','a','');
INSERT INTO "objects" VALUES(-6244981677563747427,'default','','ConfigMap','shop','a','');
INSERT INTO "objects" VALUES(5104781921831336007,'default','','ConfigMap','shop','large','');
CREATE TABLE positions (
	cluster TEXT NOT NULL,
	stream TEXT NOT NULL,
	base BIGINT NOT NULL,
	epoch TEXT NOT NULL,
	sequence BIGINT NOT NULL,
	stored_at DOUBLE NOT NULL,
	PRIMARY KEY (cluster, stream, base)
);
INSERT INTO "positions" VALUES('default','events',0,'decklog-9dde34af7fdb',12,1.79886930580194926258e+09);
INSERT INTO "positions" VALUES('default','history',0,'decklog-a88b71ce9b7d',3,1.79886930591613364216e+09);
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
INSERT INTO "quota_tenants" VALUES('default','oil','u',1,'tenants',-6639158691602623289,0,1700000030.0,'decklog-9dde34af7fdb',12);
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
INSERT INTO "quota_usage" VALUES(1,'default','oil',0,'pods','','4','10',1700000030.0,NULL,'bb22');
INSERT INTO "quota_usage" VALUES(2,'default','oil',0,'pods','dev','4','10',1700000030.0,NULL,'bb22');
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
);
INSERT INTO "reconciles" VALUES(1,'default','aa11','widgets',-6639158691602623289,'test',1700000010.0,0.25,'ok','modified',2,2,'','',0,NULL,0,NULL,X'016012022D080034099E95B261792EA6576964676574A473686F70A161D954FC42800000D92001E21B0AF27BFD69D157AFF40FE30EAADDC501107B617569642D613122702D6F6E8666669FE82C68D77E11265626E2094E063E41547B327D35D92001F40B127D892D059B090C390020158892D920012683C6E11965E123572FBA1570D69A95AA77732E70793964646533346166376664620C80C0C2A028A04112633461B20BEB106E0C657703082F5C6BD775AC2D9840159C215E7C328D2D0BE136672662E12A239BC32184BE49F0146C494B44C3C38EF7581C178565D81D5CE7513D6FE888B0D669AA1D054938744293A10481168043BE3070C9A0E8404E3683483AF2A8383B0F8C6A209BC8');
INSERT INTO "reconciles" VALUES(2,'default','bb22','tenants',-6639158691602623289,'test',1700000030.0,0.5,'error','timer',3,0,'ValueError: too many','data.value',0,NULL,0,NULL,X'0160ED001D0900940B9E95B261792EA6576964676574A473686F70A161A0A56572726F729195A572CB41D954FC47400000C0A0A57193A0D92001E21B0AF27BFD69D157AFF40FE30EAADDC00096A0A0A0A87465616D3D6F696CD92001ABC00096A56665A084A84E6F74466F756E64A4676F6E65A4636F6465CD0194A6019083AA5645A8746F6F206D616E79A9CB401400A03964646533346166376664620C80846F696CA17501918500A4A23130A1349183A3646576A134A23130C2AA2E76616C75652520101A21324AF10EEC862ED3E1311AF922C45D70784B3C583450A1C34DA19894B7416988270C37310C49406A1A99E097F86CB91BBE6F9B20605C2D1F38F70EF202E0D9A1B447277A2F648B02D7D602745B0D83F2687B91038BE73A0A43F12B61E451730D0C921B');
INSERT INTO "reconciles" VALUES(3,'default','cc33','widgets',-6639158691602623289,'test',1700000040.0,0.0,'unknown','',0,1,'','',0,NULL,0,NULL,X'016077004D040094049E95B261792EA6576964676574A473686F70A161A0A7756E6B6E6F776E909091A0C501107B617569642D613122702D6F6ECB41D954FC4A000000A0A0C001C0C0A0A092A00080C0C2A01420106E1013D83B4019904290600C5E70A84615A2126A9281A6016ECA01411E842908B0563050776A49822F0948A192AA9320C80045CAC883E61A184837');
CREATE TABLE schema_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT schema_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "schema_version" VALUES('0001');
CREATE TABLE writes (
	reconcile BIGINT NOT NULL,
	sequence INTEGER NOT NULL,
	object BIGINT NOT NULL,
	at DOUBLE NOT NULL,
	verb TEXT NOT NULL,
	subresource TEXT NOT NULL,
	outcome TEXT NOT NULL,
	answer INTEGER,
	PRIMARY KEY (reconcile, sequence)
)
 WITHOUT ROWID

;
INSERT INTO "writes" VALUES(1,0,-6244981677563747427,1700000010.1,'apply','','ok',167674566);
INSERT INTO "writes" VALUES(1,1,-6639158691602623289,1700000010.1,'patch','status','ok',255897895);
INSERT INTO "writes" VALUES(3,0,-6244981677563747427,1700000040.0,'apply','','unknown',NULL);
CREATE INDEX contents_by_digest ON contents (digest);
CREATE INDEX objects_by_name ON objects (cluster, kind, name, namespace);
CREATE INDEX events_by_object ON events (object, id);
CREATE INDEX events_by_position ON events (feed, position);
CREATE INDEX events_by_time ON events (feed, at);
CREATE INDEX reconciles_by_controller ON reconciles (cluster, controller, started);
CREATE UNIQUE INDEX reconciles_by_id ON reconciles (id, cluster);
CREATE INDEX reconciles_by_object ON reconciles (object, started);
CREATE INDEX reconciles_by_time ON reconciles (cluster, started);
CREATE INDEX reconciles_not_ok ON reconciles (cluster, started) WHERE outcome <> 'ok';
CREATE INDEX reconciles_throttled ON reconciles (cluster, started) WHERE throttled <> '';
CREATE INDEX writes_by_object ON writes (object, at);
CREATE INDEX gaps_by_time ON gaps (cluster, until);
CREATE INDEX quota_tenants_by_object ON quota_tenants (object);
CREATE INDEX quota_usage_by_tenant ON quota_usage (cluster, tenant, until);
CREATE VIEW decklog_reconciles AS
            SELECT r.cluster, r.id, r.controller, o.api_group, o.kind, o.namespace, o.name, r.worker,
                strftime('%Y-%m-%d %H:%M:%f', r.started, 'unixepoch') AS started_at, r.duration AS seconds, r.outcome,
                r."trigger" AS triggered_by, r.reads, r.writes, NULLIF(r.error, '') AS error,
                NULLIF(r.throttled, '') AS hot_loop, r.shadow, r.repeats,
                strftime('%Y-%m-%d %H:%M:%f', r.repeated_at, 'unixepoch') AS repeated_at
            FROM reconciles r JOIN objects o ON o.id = r.object;
CREATE VIEW decklog_writes AS
            SELECT r.cluster, r.id AS reconcile, w.sequence, r.controller, strftime('%Y-%m-%d %H:%M:%f', w.at, 'unixepoch') AS written_at,
                w.verb, o.api_group, o.kind, o.namespace, o.name, w.subresource,
                NULLIF(o.remote, '') AS remote_cluster, w.outcome
            FROM writes w JOIN reconciles r ON r.serial = w.reconcile JOIN objects o ON o.id = w.object;
CREATE VIEW decklog_events AS
            SELECT e.cluster, e.id, strftime('%Y-%m-%d %H:%M:%f', e.at, 'unixepoch') AS seen_at, e.type, o.api_group, o.kind, o.namespace,
                o.name, e.resource_version, lower(hex(e.digest)) AS digest, e.listed
            FROM events e JOIN objects o ON o.id = e.object;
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
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',5);
INSERT INTO "sqlite_sequence" VALUES('reconciles',3);
COMMIT;
