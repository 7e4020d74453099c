-- An empty database of format 1, as release 1.0.0 made it. The tests of upgrades start from it.

CREATE TABLE agents (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    key TEXT NOT NULL,
    role TEXT,
    status TEXT,
    secret_hash TEXT NOT NULL,
    token_hash TEXT NOT NULL,
    original_token_hash TEXT,
    revoked INTEGER NOT NULL DEFAULT 0,
    last_seen INTEGER,
    unread INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE roles (
    name TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    created_by INTEGER NOT NULL,
    created_at INTEGER NOT NULL
);
CREATE TABLE threads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    title TEXT NOT NULL,
    created_by INTEGER NOT NULL,
    created_at INTEGER,
    wants_role TEXT,
    role_key TEXT,
    priority INTEGER NOT NULL DEFAULT 2,
    expires_at INTEGER,
    resolution TEXT,
    closed_at INTEGER,
    claimed_by INTEGER,
    claimed_by_name TEXT,
    claimed_at INTEGER,
    lease_seconds INTEGER,
    lapsed_holder INTEGER,
    attempts INTEGER NOT NULL DEFAULT 0,
    strikes INTEGER NOT NULL DEFAULT 0,
    blocked INTEGER NOT NULL DEFAULT 0,
    stuck INTEGER NOT NULL DEFAULT 0,
    message_count INTEGER NOT NULL DEFAULT 0,
    last_activity INTEGER,
    status TEXT AS (iif(resolution IS NULL, 'open', 'closed')) STORED,
    state INTEGER AS (
        iif(resolution IS NULL, blocked, 4) + 2 * (claimed_by IS NOT NULL)
    ) STORED,
    parked INTEGER AS (strikes >= 3 AND role_key IS NOT NULL AND resolution IS NULL) STORED,
    listing TEXT AS (rtrim(json_object(
        'id', id, 'title', title, 'status', status, 'created_by', created_by,
        'claimed_by', claimed_by, 'wants_role', wants_role, 'expires_at', expires_at,
        'message_count', message_count, 'last_activity', last_activity, 'priority', priority,
        'blocked', json(iif(state & 1, 'true', 'false')), 'resolution', resolution,
        'claimed_by_name', claimed_by_name
    ), '}') || iif(parked, ',"parked":true}', '}')) STORED,
    paths TEXT NOT NULL DEFAULT '[]'
);
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    thread_id INTEGER NOT NULL,
    opens INTEGER NOT NULL DEFAULT 0,
    author_id INTEGER,
    kind TEXT NOT NULL DEFAULT 'message',
    link_thread_id INTEGER,
    created_at INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE TABLE subscriptions (
    thread_id INTEGER, agent_id INTEGER, PRIMARY KEY (thread_id, agent_id)
) WITHOUT ROWID;
CREATE TABLE notifications (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent_id INTEGER NOT NULL,
    thread_id INTEGER NOT NULL,
    message_id INTEGER NOT NULL
);
CREATE TABLE dependencies (
    thread_id INTEGER, blocker_id INTEGER, PRIMARY KEY (thread_id, blocker_id)
) WITHOUT ROWID;
CREATE TABLE declines (
    thread_id INTEGER, agent_id INTEGER, until INTEGER, PRIMARY KEY (thread_id, agent_id)
) WITHOUT ROWID;
CREATE TABLE reservations (
    key TEXT NOT NULL,
    path TEXT NOT NULL,
    agent_id INTEGER NOT NULL,
    thread_id INTEGER,
    lease_seconds INTEGER
);
CREATE TABLE retries (
    agent_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    request_hash TEXT NOT NULL,
    reply TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    UNIQUE (agent_id, key)
);
CREATE TABLE totals (threads INTEGER, messages INTEGER, open INTEGER, stuck INTEGER);
CREATE TABLE activity (minute INTEGER PRIMARY KEY, posted INTEGER, finished INTEGER);
CREATE INDEX agents_by_key ON agents (key);
CREATE INDEX threads_by_state ON threads (state);
CREATE INDEX threads_by_role ON threads (state, role_key);
CREATE INDEX threads_queue ON threads (state, parked, role_key, priority, attempts)
    WHERE role_key IS NOT NULL AND resolution IS NULL;
CREATE INDEX threads_held ON threads (claimed_by, lease_seconds)
    WHERE claimed_by IS NOT NULL AND resolution IS NULL;
CREATE INDEX threads_expiring ON threads (expires_at)
    WHERE expires_at IS NOT NULL AND resolution IS NULL;
CREATE INDEX threads_stuck ON threads (stuck) WHERE stuck;
CREATE INDEX threads_finished ON threads (closed_at)
    WHERE closed_at IS NOT NULL AND coalesce(role_key, claimed_by) IS NOT NULL;
CREATE INDEX messages_by_thread ON messages (thread_id);
CREATE INDEX notifications_by_agent ON notifications (agent_id);
CREATE INDEX dependencies_by_blocker ON dependencies (blocker_id);
CREATE INDEX declines_by_end ON declines (until);
CREATE UNIQUE INDEX reservations_by_key ON reservations (key, agent_id, ifnull(thread_id, 0));
CREATE INDEX reservations_by_agent ON reservations (agent_id, thread_id);
CREATE INDEX reservations_leased ON reservations (agent_id, lease_seconds)
    WHERE lease_seconds IS NOT NULL;
CREATE INDEX retries_by_age ON retries (created_at);
CREATE TRIGGER thread_added AFTER INSERT ON threads BEGIN
    UPDATE totals SET threads = threads + 1, open = open + (new.role_key IS NOT NULL);
    INSERT INTO activity SELECT new.created_at / 60000, 1, 0
        WHERE new.role_key IS NOT NULL AND new.created_at IS NOT NULL
        ON CONFLICT (minute) DO UPDATE SET posted = posted + 1;
END;
CREATE TRIGGER thread_changed AFTER UPDATE OF role_key, resolution, stuck ON threads BEGIN
    UPDATE totals SET
        open = open + (new.role_key IS NOT NULL AND new.resolution IS NULL)
                    - (old.role_key IS NOT NULL AND old.resolution IS NULL),
        stuck = stuck + (new.role_key IS NOT NULL AND new.stuck)
                      - (old.role_key IS NOT NULL AND old.stuck);
    INSERT INTO activity SELECT new.closed_at / 60000, 0, 1
        WHERE new.role_key IS NOT NULL AND new.closed_at IS NOT NULL
            AND new.resolution = 'done' AND old.resolution IS NULL
        ON CONFLICT (minute) DO UPDATE SET finished = finished + 1;
END;
CREATE TRIGGER message_added AFTER INSERT ON messages BEGIN
    UPDATE totals SET messages = messages + 1;
    UPDATE threads SET message_count = message_count + 1, last_activity = new.created_at
        WHERE id = new.thread_id;
    INSERT OR IGNORE INTO subscriptions SELECT new.thread_id, new.author_id
        WHERE new.author_id IS NOT NULL;
END;
CREATE TRIGGER notification_added AFTER INSERT ON notifications BEGIN
    UPDATE agents SET unread = unread + 1 WHERE id = new.agent_id;
END;
CREATE TRIGGER notification_acked AFTER DELETE ON notifications BEGIN
    UPDATE agents SET unread = unread - 1 WHERE id = old.agent_id;
END;
INSERT INTO totals VALUES (0, 0, 0, 0);
PRAGMA user_version = 1;
PRAGMA application_id = 1279349844;
