"""A status is asked for often, on the event loop, so it must not cost the length of the run."""

from forkback.repo.repo import writer_of
from forkback.runs import record
from forkback.runs.record import Mark


def test_a_status_reads_only_the_steps_since_the_last_one(main, monkeypatch):
    def mark(status):
        with writer_of(main) as writer:
            return writer.append(Mark(branch=main.name, status=status).as_note())

    mark("running")
    steps = [main.note(str(number)) for number in range(50)]
    assert record.status_of(main) == "running"

    read, mark_in = [], record.mark_in
    monkeypatch.setattr(record, "mark_in", lambda commit: read.append(commit) or mark_in(commit))
    newer = main.note("one more")
    assert record.status_of(main) == "running"
    assert newer in read and not set(read) & set(steps)

    mark("done")
    main.note("after the end")
    assert record.status_of(main) == "done"
    main.revert(steps[10])
    assert record.status_of(main) == "running"
