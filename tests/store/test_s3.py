"""A store on a real S3 server (SeaweedFS), in a network namespace with its clients."""

import json
import re
import shutil

import pytest

from helpers import FS, contents, in_namespaces, write_rows

KEY, SECRET = "TESTKEYID12345", "test-secret-67890"


def test_ingest_read_train_and_maintain_on_s3(ingested, slides, tiny_encoder, tmp_path):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    identity = {
        "name": "t",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    write_rows(tmp_path / "labels.csv", ("slide", "y"), *zip("abc", "010", strict=True))
    write_rows(tmp_path / "splits_0.csv", ("train", "val"), ("a", "c"), ("b", ""))
    ingest = f"{FS} ingest {slides} --encoder {tiny_encoder}"
    (tmp_path / "client.sh").write_text(f"""set -e
        {ingest} --magnifications 10,20 & other=$!
        {ingest} --magnifications 10,20; wait $other
        {ingest}
        {FS} train paths --labels labels.csv --target y --splits splits_0.csv --epochs 1 --out run
        {FS} heatmap run c
        {FS} export copy --format store
        {FS} remove a; {FS} gc --forget-runs; {FS} verify
        AWS_SECRET_ACCESS_KEY=wrong {FS} status || true
        AWS_ACCESS_KEY_ID= {FS} status || true
    """)
    script = f"""
        mkdir weed
        weed server -dir=weed -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
            -master.volumeSizeLimitMB=64 -s3 -s3.config=s3.json > weed.log 2>&1 &
        until (: < /dev/tcp/127.0.0.1/8333) 2> /dev/null; do sleep 0.5; done
        echo 's3.bucket.create -name cohort' | weed shell -master=127.0.0.1:9333 >> weed.log
        export AWS_ACCESS_KEY_ID={KEY} AWS_SECRET_ACCESS_KEY={SECRET} AWS_ENDPOINT_URL=http://127.0.0.1:8333
        FS_STORE=s3://cohort/features strace -f -qq --seccomp-bpf -e trace=connect -o trace sh client.sh
    """
    ended = in_namespaces(script, tmp_path)
    assert "of 2 slides. All is well." in ended.stdout
    assert "Check the bucket and the keys" in ended.stderr and "needs AWS_ACCESS_KEY_ID" in ended.stderr
    assert contents(tmp_path / "copy") == contents(ingested)
    written = [path.read_bytes() for path in (*tmp_path.glob("run/**/*.*"), *tmp_path.glob("weed/cohort*"))]
    assert not any(
        word.encode() in data
        for word in (KEY, SECRET)
        for data in [*written, (ended.stdout + ended.stderr).encode()]
    )
    assert set(re.findall(r'"([0-9a-f]*[.:][0-9a-f.:]+)"', (tmp_path / "trace").read_text())) <= {
        "127.0.0.1",
        "::1",
        "::ffff:127.0.0.1",
    }


@pytest.mark.parametrize(
    "location", ["s3://key:hunter2@bucket/x", "gs://bucket/x", "s3://bucket/x?token=hunter2"]
)
def test_other_urls_are_refused_without_repeating_them(fs, location):
    ended = fs("status", "--store", location)
    assert ended.returncode == 2 and "hunter2" not in ended.stderr
