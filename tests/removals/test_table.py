from tests.removals.table import NOT_FOR_STREAMS, REMOVALS, SOURCE, SUSPECTS


def test_every_wait_and_hold_in_the_source_has_its_removal():
    listed = {(each.file, each.line()) for each in REMOVALS}
    files = [path for end in ("py", "pyx", "pxd", "c") for path in SOURCE.rglob(f"*.{end}")]
    found = {
        (name, number)
        for path in files
        if not (name := str(path.relative_to(SOURCE))).startswith(tuple(NOT_FOR_STREAMS))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if SUSPECTS.match(line)
    }
    assert len(found) > 50 and found - listed == set()
