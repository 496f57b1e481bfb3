"""A year of nightlies under a retention rule: whether the store's size levels off.

PYTHONPATH=tests/helpers python benchmarks/retention.py [NIGHTS]

The jobs are real, and each has a new module. The days are not: after each job, the store's times
are moved back by one.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from aging import age, row_counts
from support import adds, job_of

from ireefleet import Fleet
from ireefleet.cli.server import RetentionOptions

RULE = RetentionOptions(retain_age="10d").rule()


def nightly(night, branch):
    """With inputs too large for SQL, so that the folder of artifacts is pruned too."""
    values = np.full(100_000, night, "f4")
    cases = [
        {"name": f"case {n}", "inputs": [values], "expect": [values + night]} for n in range(4)
    ]
    cases[0]["benchmark"] = {"time": "10ms"}
    cases[1]["expect"] = [values - 1]
    labels = {"branch": branch, "commit": str(night)}
    source = adds(float(night), "100000xf32")
    return job_of(source, *cases, name=f"night {night}", labels=labels)


def is_whole(fleet, job, folder):
    report = job.report()
    job.download(Path(folder, "job.zip"))
    fleet.reproduce(report.results[1].id, Path(folder, "repro.zip"))
    return len(report.results) == 4 and all(fleet.logs(each.id) for each in report.results)


def main(nights):
    with tempfile.TemporaryDirectory() as folder, Fleet(home=f"{folder}/home") as fleet:
        store, kept, sizes = fleet._transport.store, [], []
        for night in range(1, nights + 1):
            job = fleet.submit(nightly(night, "release" if night == 5 else "main"))
            job.wait()
            if night == 3:
                job.pin()
            kept += [job] * (night in (3, 5, nights))
            age(store, 1)
            fleet._api.collect_garbage(RULE)
            files = [Path(folder, "home/fleet.db"), *Path(folder, "home/artifacts").rglob("*")]
            sizes.append(sum(each.stat().st_size for each in files if each.is_file()) / 2**20)
            if night % 30 == 0 or night == nights:
                rows = sum(row_counts(store).values())
                print(f"Night {night}: {sizes[-1]:.1f} MiB, {rows:,} rows", flush=True)
        whole = all(is_whole(fleet, job, folder) for job in kept)
        reports = [fleet.job(each.id).report() for each in fleet.jobs(1000)]
        have_verdicts = all(len(report.results) == 4 for report in reports)
        print(f"The pinned job and the baselines are whole: {whole}")
        print(f"All {len(reports)} jobs that are left have all their verdicts: {have_verdicts}")
        print(f"The size is {sizes[-1] / sizes[nights // 2]:.2f}× that of the middle night")
    return whole and have_verdicts and sizes[-1] < 1.1 * sizes[nights // 2]


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 365))
