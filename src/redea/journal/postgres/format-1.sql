-- The first format of the PostgreSQL store. Stores that exist keep these tables and functions, so
-- only the comments here may change.
--
-- Every write is one call of a function below, and so one transaction that never waits for its
-- client. A process that is paused therefore holds no lock that another needs. Each function is
-- safe to call again when its reply was lost.
--
-- A process numbers its leases, pins and heartbeats from one counter. Such a number is a "tick",
-- and tells which of two requests came first, even if they arrive out of order.

CREATE TABLE redea.store (id text NOT NULL, blobs text NOT NULL);

CREATE TABLE redea.processes (
    id bigint PRIMARY KEY,
    lock bigint NOT NULL,  -- the advisory lock that its present connection holds
    seen timestamptz NOT NULL,  -- its latest heartbeat
    pinned_from bigint NOT NULL DEFAULT 0  -- its pins from before this tick are not needed
) WITH (fillfactor = 50);

CREATE TABLE redea.sessions (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL UNIQUE,
    head bigint NOT NULL DEFAULT 0,
    fence bigint NOT NULL DEFAULT 0,
    owner text NOT NULL DEFAULT '',
    process bigint,
    tick bigint,
    crashed_at timestamptz,
    watched_until timestamptz NOT NULL DEFAULT '-infinity',
    request bigint  -- the call of `create_sessions` that made it
) WITH (fillfactor = 70);
CREATE INDEX owned ON redea.sessions (process) WHERE process IS NOT NULL;

CREATE TABLE redea.events (
    session bigint,
    seq bigint,
    parent bigint,
    kind text NOT NULL,
    digest bytea NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (session, seq)
);
CREATE INDEX edges ON redea.events (session, seq)
    WHERE kind IN ('run_started', 'run_ended', 'rewound', 'forked');

CREATE TABLE redea.snapshots (session bigint PRIMARY KEY, data bytea NOT NULL);

-- A command that was taken keeps its id, without a body, so that a repeat does nothing.
CREATE TABLE redea.inbox (
    session bigint,
    id text,  -- a digest, since a client may choose any text
    number bigint GENERATED ALWAYS AS IDENTITY,
    fence bigint NOT NULL,
    request bigint NOT NULL,
    body bytea,
    PRIMARY KEY (session, id)
);
CREATE INDEX waiting ON redea.inbox (session, number) WHERE body IS NOT NULL;

-- `data` is the compressed blob or, in a store with a bucket, the name of its object.
CREATE TABLE redea.blobs (digest text PRIMARY KEY, size bigint NOT NULL, data bytea NOT NULL);
ALTER TABLE redea.blobs ALTER data SET STORAGE EXTERNAL;

CREATE TABLE redea.pins (process bigint NOT NULL, tick bigint NOT NULL, digests text[] NOT NULL);
CREATE INDEX pinned ON redea.pins (process, tick);
CREATE TABLE redea.collections (id bigint PRIMARY KEY, process bigint NOT NULL);

-- The planner's statistics would keep samples of these, where no purge reaches.
ALTER TABLE redea.events ALTER body SET STATISTICS 0;
ALTER TABLE redea.snapshots ALTER data SET STATISTICS 0;
ALTER TABLE redea.inbox ALTER body SET STATISTICS 0;
ALTER TABLE redea.blobs ALTER data SET STATISTICS 0;


-- Processes and ownership

-- How long a process may go without a heartbeat before it loses its sessions.
CREATE FUNCTION redea.lapse() RETURNS interval LANGUAGE sql IMMUTABLE
AS $$ SELECT interval '8 seconds' $$;

-- Whether a process is connected. With `_beating`, it must also have sent a recent heartbeat.
CREATE FUNCTION redea.is_there(_process bigint, _beating boolean) RETURNS boolean
LANGUAGE plpgsql STRICT AS $$
DECLARE
    p redea.processes;
BEGIN
    SELECT * INTO p FROM redea.processes WHERE id = _process;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF p.seen < pg_postmaster_start_time() THEN
        -- A restart took every lock, so each process gets time to come back.
        RETURN clock_timestamp() < pg_postmaster_start_time() + redea.lapse();
    ELSIF pg_try_advisory_lock_shared(p.lock) THEN
        PERFORM pg_advisory_unlock_shared(p.lock);
        RETURN false;
    END IF;
    RETURN NOT _beating OR clock_timestamp() < p.seen + redea.lapse();
END $$;

-- Records a heartbeat, and frees the process's sessions that are not in `_held`, whose release must
-- have been lost. Returns the ticks of those that it still owns.
CREATE FUNCTION redea.beat(_process bigint, _lock bigint, _held bigint[], _tick bigint)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    UPDATE redea.sessions SET process = NULL, crashed_at = coalesce(crashed_at, now())
        WHERE process = _process AND tick < _tick AND tick <> ALL (_held);
    INSERT INTO redea.processes VALUES (_process, _lock, clock_timestamp())
        ON CONFLICT (id) DO UPDATE SET lock = excluded.lock, seen = excluded.seen;
    RETURN ARRAY(SELECT tick FROM redea.sessions WHERE process = _process);
END $$;

-- Locks a session's row and returns it, after adding it if it is new.
CREATE FUNCTION redea.locked(_session text) RETURNS redea.sessions LANGUAGE plpgsql AS $$
DECLARE
    s redea.sessions;
BEGIN
    LOOP
        SELECT * INTO s FROM redea.sessions WHERE id = _session FOR UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO redea.sessions (id) VALUES (_session) ON CONFLICT DO NOTHING;
    END LOOP;
    RETURN s;
END $$;

-- Makes the process the owner unless a live one is, and returns the session's row either way.
CREATE FUNCTION redea.acquire(_session text, _process bigint, _tick bigint, _owner text)
RETURNS redea.sessions LANGUAGE plpgsql AS $$
DECLARE
    s redea.sessions := redea.locked(_session);
BEGIN
    IF s.process = _process AND s.tick >= _tick THEN
        RETURN s;
    ELSIF s.process <> _process THEN
        IF redea.is_there(s.process, true) THEN
            RETURN s;
        END IF;
        -- It may have lived until its next heartbeat was due.
        s.crashed_at := (SELECT least(seen + interval '2 seconds', clock_timestamp())
            FROM redea.processes WHERE id = s.process);
    END IF;
    UPDATE redea.sessions
        SET fence = fence + 1, owner = _owner, process = _process, tick = _tick,
            crashed_at = s.crashed_at
        WHERE number = s.number RETURNING * INTO s;
    RETURN s;
END $$;

-- Notifies of new events, but only if someone watches: commits that notify cannot share a sync.
CREATE FUNCTION redea.announce(s redea.sessions) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF s.watched_until > clock_timestamp() OR s.head = 0 THEN
        PERFORM pg_notify('redea', 'events ' || s.id);
    END IF;
END $$;

-- Asks for notifications of the session's events for a while, and returns its latest `seq`.
CREATE FUNCTION redea.watch(_session text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    UPDATE redea.sessions SET watched_until = now() + interval '20 seconds'
        WHERE id = _session AND watched_until < now() + interval '10 seconds';
    RETURN coalesce((SELECT head FROM redea.sessions WHERE id = _session), 0);
END $$;

CREATE FUNCTION redea.release(
    _session text, _process bigint, _fence bigint, _crashed_at float8, _pinned_from bigint
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s redea.sessions;
BEGIN
    UPDATE redea.sessions SET process = NULL, crashed_at = to_timestamp(_crashed_at)
        WHERE id = _session AND process = _process AND fence = _fence RETURNING * INTO s;
    IF FOUND THEN
        PERFORM redea.announce(s);
    END IF;
    UPDATE redea.processes SET pinned_from = greatest(pinned_from, _pinned_from)
        WHERE id = _process;
    DELETE FROM redea.pins WHERE process = _process AND tick < _pinned_from
        AND NOT EXISTS (SELECT FROM redea.collections);
END $$;

CREATE FUNCTION redea.leave(_process bigint) RETURNS void LANGUAGE sql AS $$
    SELECT set_config('synchronous_commit', 'off', true);
    UPDATE redea.sessions SET process = NULL, crashed_at = now() WHERE process = _process;
    DELETE FROM redea.processes WHERE id = _process;
$$;

-- Raises unless the lease is valid. Locks the session's row, so that nobody can take it over before
-- this transaction ends.
CREATE FUNCTION redea.fenced(_session text, _process bigint, _fence bigint)
RETURNS redea.sessions LANGUAGE plpgsql AS $$
DECLARE
    s redea.sessions;
BEGIN
    SELECT * INTO s FROM redea.sessions WHERE id = _session FOR UPDATE;
    IF (s.process, s.fence) IS DISTINCT FROM (_process, _fence) THEN
        RAISE 'fenced' USING ERRCODE = 'RD001', DETAIL = _session, HINT = coalesce(s.owner, '');
    END IF;
    RETURN s;
END $$;


-- Blobs. Whoever stores or looks for one pins it first, and `drop_blobs` spares what is pinned.
-- No pin is deleted during a garbage collection, which may have read the logs before the event
-- that refers to the blob was written.

CREATE FUNCTION redea.pin(_process bigint, _tick bigint, _digests text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(1919247461, 2);
    INSERT INTO redea.pins VALUES (_process, _tick, _digests);
END $$;

CREATE FUNCTION redea.put(
    _process bigint, _tick bigint, _digests text[], _sizes bigint[], _data bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(_digests) > 0 THEN
        PERFORM redea.pin(_process, _tick, _digests);
        -- A copy that differs is damaged, and this mends it. The order prevents deadlocks.
        INSERT INTO redea.blobs AS b SELECT * FROM unnest(_digests, _sizes, _data) ORDER BY 1
            ON CONFLICT (digest) DO UPDATE SET size = excluded.size, data = excluded.data
            WHERE b.data <> excluded.data;
    END IF;
END $$;

-- Starts a garbage collection, after deleting the pins that nobody needs. A process that has lost
-- its connection may yet go on with a session that nobody took, so its pins last for as long as it
-- has a session that is older than they are.
CREATE FUNCTION redea.begin_collection(_id bigint, _process bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM redea.collections WHERE NOT redea.is_there(process, false);
    DELETE FROM redea.pins p
        WHERE NOT EXISTS (SELECT FROM redea.collections)
        AND NOT EXISTS (SELECT FROM redea.sessions s WHERE s.process = p.process AND s.tick < p.tick)
        AND NOT EXISTS (SELECT FROM redea.processes o
            WHERE o.id = p.process AND o.pinned_from <= p.tick AND redea.is_there(o.id, false));
    INSERT INTO redea.collections VALUES (_id, _process) ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION redea.drop_blobs(_collection bigint, _digests text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1919247461, 2);
    PERFORM FROM redea.collections WHERE id = _collection FOR SHARE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM redea.blobs WHERE digest IN (
        SELECT unnest(_digests) EXCEPT SELECT unnest(digests) FROM redea.pins);
    RETURN true;
END $$;


-- Logs and inboxes

CREATE FUNCTION redea.append(
    _session text, _process bigint, _fence bigint,
    _seqs bigint[], _parents bigint[], _kinds text[], _hashes bytea[], _bodies bytea[],
    _taken text[], _snapshot bytea,
    _tick bigint, _digests text[], _sizes bigint[], _data bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s redea.sessions := redea.fenced(_session, _process, _fence);
    landed integer := 0;
BEGIN
    -- The batch may begin with one that was cancelled, or whose reply was lost.
    WHILE _seqs[landed + 1] <= s.head AND EXISTS (SELECT FROM redea.events
        WHERE session = s.number AND seq = _seqs[landed + 1] AND digest = _hashes[landed + 1])
    LOOP
        landed := landed + 1;
    END LOOP;
    IF landed < cardinality(_seqs) THEN
        INSERT INTO redea.events SELECT s.number, r.seq, r.parent, r.kind, r.digest, r.body
            FROM unnest(_seqs, _parents, _kinds, _hashes, _bodies)
                WITH ORDINALITY r (seq, parent, kind, digest, body, place)
            WHERE r.place > landed;
        UPDATE redea.sessions SET head = greatest(head, _seqs[cardinality(_seqs)])
            WHERE number = s.number;
        PERFORM redea.announce(s);
    END IF;
    IF cardinality(_digests) > 0 THEN
        PERFORM redea.put(_process, _tick, _digests, _sizes, _data);
    END IF;
    IF cardinality(_taken) > 0 THEN
        UPDATE redea.inbox SET body = NULL WHERE session = s.number AND id = ANY (_taken);
        PERFORM pg_notify('redea', 'taken ' || _session);
    END IF;
    IF _snapshot IS NOT NULL THEN
        INSERT INTO redea.snapshots VALUES (s.number, _snapshot)
            ON CONFLICT (session) DO UPDATE SET data = excluded.data;
    END IF;
END $$;

CREATE FUNCTION redea.send(
    _session text, _id text, _body bytea, _request bigint,
    _process bigint, _tick bigint, _digests text[], _sizes bigint[], _data bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    s redea.sessions;
BEGIN
    -- With the lock, a session's commands are numbered in the order in which they appear.
    SELECT * INTO s FROM redea.sessions WHERE id = _session FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM redea.put(_process, _tick, _digests, _sizes, _data);
    INSERT INTO redea.inbox (session, id, fence, request, body)
        VALUES (s.number, _id, s.fence, _request, _body) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM pg_notify('redea', 'mail ' || _session);
    END IF;
    RETURN (SELECT request = _request FROM redea.inbox WHERE session = s.number AND id = _id);
END $$;

-- `_homes` names the session of each record.
CREATE FUNCTION redea.create_sessions(
    _request bigint, _sessions text[], _homes text[],
    _seqs bigint[], _parents bigint[], _kinds text[], _hashes bytea[], _bodies bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text;
    s redea.sessions;
BEGIN
    FOR name IN SELECT unnest(_sessions) ORDER BY 1 LOOP
        s := redea.locked(name);
        IF s.request = _request THEN
            RETURN;
        ELSIF s.head > 0 THEN
            RAISE 'taken' USING ERRCODE = 'RD002', DETAIL = name;
        END IF;
        PERFORM redea.announce(s);
    END LOOP;
    INSERT INTO redea.events SELECT o.number, r.seq, r.parent, r.kind, r.digest, r.body
        FROM unnest(_homes, _seqs, _parents, _kinds, _hashes, _bodies)
            r (home, seq, parent, kind, digest, body)
        JOIN redea.sessions o ON o.id = r.home;
    UPDATE redea.sessions o SET request = _request,
        head = (SELECT coalesce(max(seq), 0) FROM redea.events WHERE session = o.number)
        WHERE id = ANY (_sessions);
END $$;

-- This is the contract's `rewrite`. `_letters` are the new bodies of the `_commands`.
CREATE FUNCTION redea.revise(
    _session text, _process bigint, _fence bigint,
    _seqs bigint[], _parents bigint[], _kinds text[], _hashes bytea[], _bodies bytea[],
    _commands text[], _letters bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s redea.sessions := redea.fenced(_session, _process, _fence);
BEGIN
    DELETE FROM redea.events WHERE session = s.number AND seq = ANY (_seqs);
    INSERT INTO redea.events
        SELECT s.number, * FROM unnest(_seqs, _parents, _kinds, _hashes, _bodies);
    UPDATE redea.sessions SET head = greatest(head, (SELECT max(seq) FROM unnest(_seqs) seq))
        WHERE number = s.number;
    UPDATE redea.inbox i SET body = c.body FROM unnest(_commands, _letters) c (id, body)
        WHERE i.session = s.number AND i.id = c.id;
    DELETE FROM redea.snapshots WHERE session = s.number;
    PERFORM redea.announce(s);
END $$;

CREATE FUNCTION redea.remove(_session text, _process bigint, _fence bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    s redea.sessions;
BEGIN
    IF EXISTS (SELECT FROM redea.sessions WHERE id = _session) THEN
        s := redea.fenced(_session, _process, _fence);
        DELETE FROM redea.events WHERE session = s.number;
        DELETE FROM redea.snapshots WHERE session = s.number;
        DELETE FROM redea.inbox WHERE session = s.number;
        DELETE FROM redea.sessions WHERE number = s.number;
    END IF;
END $$;
