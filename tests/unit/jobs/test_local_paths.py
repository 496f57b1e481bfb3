import pytest

from ireefleet_jobs.base.text import without_local_paths


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("-o /home/ann/.local/share/ireefleet/node/scratch/1/a.o", "-o $NODE/scratch/1/a.o"),
        ("'/srv/ann/fleets/4f/node-gpu-1/toolchains/3.9.0'", "'$NODE/toolchains/3.9.0'"),
        ('File "/opt/ann/lib/python3.11/site-packages/a.py"', 'File "$PACKAGES/a.py"'),
        ("ssh -F /home/ann/config, --x=/root/y", "ssh -F ~/config, --x=~/y"),
        ("/data/my fleet/blobs/1 /data/my fleets", "$NODE/blobs/1 /data/my fleets"),
    ],
)
def test_a_path_loses_the_part_that_names_a_machine_or_a_user(text, shown):
    assert without_local_paths(text, {"/data/my fleet": "$NODE"}) == shown


@pytest.mark.parametrize(
    "text", ["/encoder/home/Add", "https://a.example/home/ann", "source/root/a.mlir", "/rooted/Mul"]
)
def test_what_is_no_local_path_stays(text):
    assert without_local_paths(text) == text
