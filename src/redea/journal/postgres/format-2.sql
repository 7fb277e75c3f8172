-- The second format of the PostgreSQL store. It only adds to the first, and rewrites no row.

-- A large blob is a list of chunks, and each chunk is a row of `redea.blobs`.
CREATE TABLE redea.chunk_lists (digest text PRIMARY KEY, data bytea NOT NULL);

-- A cache of what a list of sessions shows, as of the event `seq`.
CREATE TABLE redea.summaries (
    session bigint PRIMARY KEY,
    seq bigint NOT NULL,
    workspace text NOT NULL,  -- a digest, like `repo`, since not every text can be indexed
    repo text NOT NULL,
    data bytea NOT NULL
);
CREATE INDEX by_workspace ON redea.summaries (workspace);
CREATE INDEX by_repo ON redea.summaries (repo);
ALTER TABLE redea.summaries ALTER data SET STATISTICS 0;

CREATE FUNCTION redea.drop_summaries() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM redea.summaries WHERE session IN (SELECT session FROM deleted);
    RETURN NULL;
END $$;
CREATE TRIGGER drop_summaries AFTER DELETE ON redea.events REFERENCING OLD TABLE AS deleted
    FOR EACH STATEMENT EXECUTE FUNCTION redea.drop_summaries();

-- Keeps only the summaries that are still current, since a purge may have come in between.
CREATE FUNCTION redea.summarize(
    _sessions bigint[], _seqs bigint[], _workspaces text[], _repos text[], _data bytea[]
) RETURNS void LANGUAGE sql AS $$
    SELECT set_config('synchronous_commit', 'off', true);
    INSERT INTO redea.summaries
        SELECT n.* FROM unnest(_sessions, _seqs, _workspaces, _repos, _data) n (session, seq)
        JOIN redea.sessions s ON s.number = n.session AND s.head = n.seq
        ORDER BY 1 FOR SHARE OF s SKIP LOCKED
        ON CONFLICT (session) DO UPDATE SET seq = excluded.seq, workspace = excluded.workspace,
            repo = excluded.repo, data = excluded.data;
$$;

CREATE FUNCTION redea.put_list(_process bigint, _tick bigint, _digest text, _data bytea)
RETURNS void LANGUAGE sql AS $$
    SELECT redea.pin(_process, _tick, ARRAY[_digest]);
    INSERT INTO redea.chunk_lists AS l VALUES (_digest, _data)
        ON CONFLICT (digest) DO UPDATE SET data = excluded.data WHERE l.data <> excluded.data;
$$;


-- A process of an earlier format may finish the sessions that it has. It must not take another,
-- whose events it would misread, nor delete blobs. So both now ask for the caller's format.

CREATE FUNCTION redea.check_format(_format integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _format < (SELECT max(number) FROM redea.formats) THEN
        RAISE 'a newer redea has upgraded it, so start this again with that one';
    END IF;
END $$;

ALTER FUNCTION redea.acquire RENAME TO take;
CREATE FUNCTION redea.acquire(
    _session text, _process bigint, _tick bigint, _owner text, _format integer DEFAULT 1
) RETURNS redea.sessions LANGUAGE plpgsql AS $$
BEGIN
    PERFORM redea.check_format(_format);
    RETURN redea.take(_session, _process, _tick, _owner);
END $$;

ALTER FUNCTION redea.drop_blobs RENAME TO drop_whole_blobs;
CREATE FUNCTION redea.drop_blobs(_collection bigint, _digests text[], _format integer DEFAULT 1)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM redea.check_format(_format);
    IF NOT redea.drop_whole_blobs(_collection, _digests) THEN  -- which also locks the pins
        RETURN false;
    END IF;
    DELETE FROM redea.chunk_lists WHERE digest IN (
        SELECT unnest(_digests) EXCEPT SELECT unnest(digests) FROM redea.pins);
    RETURN true;
END $$;
