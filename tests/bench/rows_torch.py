import dense


def row_warm_4(bench):
    """four bfloat16 .pt files in the page cache, loaded with mmap=True"""
    paths = dense.sources(bench, suffix=".pt")
    jobs = {"plain file": dense.plain_file(paths[0]), "avgfs": dense.avgfs(paths), "script": dense.script(paths)}
    bench.audit(jobs["avgfs"], dense.expected(paths))
    times = bench.race(jobs, paths)
    bench.target("speed against the script", times["script"] / times["avgfs"], "at least", 2.5)
