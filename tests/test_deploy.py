"""A real `dask scheduler` and `dask worker`s, started by the scripts in deploy/."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from helpers import assert_same_bits, wait_until

from bsvd_dask import BlockSVD, load, read_ratings

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"
BSVD = sys.executable, "-m", "bsvd_dask"


class Site:
    """Starts processes with deploy/tls.sh in effect, and kills them all in the end."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def use_tls(self):
        subprocess.run([DEPLOY / "make-certificates.sh", self.folder / "tls"], check=True)
        self.env["BSVD_TLS_DIR"] = str(self.folder / "tls")

    def start(self, *command, host=None, **options):
        inside = ["ip", "netns", "exec", host] if host else []
        script = ["sh", "-c", '. "$0" && exec "$@"', DEPLOY / "tls.sh", *command]
        options |= {"env": self.env, "cwd": self.folder, "start_new_session": True, "text": True}
        self.processes.append(subprocess.Popen(inside + script, **options))
        return self.processes[-1]

    def cluster(self, address="127.0.0.1", hosts=(None, None, None)):
        note = self.folder / f"scheduler-{len(self.processes)}.json"
        self.start(DEPLOY / "scheduler.sh", address, "0", "--scheduler-file", note, host=hosts[0])
        wait_until(lambda: note.exists() and note.read_text().endswith("}"), 60)
        contact = json.loads(note.read_text())["address"]
        for host in hosts[1:]:
            self.start(
                DEPLOY / "worker.sh",
                address,
                contact.rpartition(":")[2],
                "--nthreads",
                "1",
                host=host,
            )
        return contact

    def listening(self):
        family = [psutil.Process(p.pid) for p in self.processes if p.poll() is None]
        family += [child for parent in family for child in parent.children(recursive=True)]
        return {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}

    def close(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def site(tmp_path, train):
    train.to_csv(tmp_path / "r.csv", index=False)
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.mark.parametrize("tls", [False, True])
def test_a_cluster_gives_the_bits_of_a_local_fit(site, train, fitted, tls):
    if tls:
        site.use_tls()
    address = site.cluster()
    assert address.startswith("tls:" if tls else "tcp:")
    command = "train", "r.csv", "--out", "m", "--blocks", "2", "--scheduler", address
    assert site.start(*BSVD, *command).wait() == 0
    assert_same_bits(load(site.folder / "m"), fitted)
    assert site.listening() == {"127.0.0.1"}

    example = ROOT / "examples" / "several_machines.py"
    assert site.start(sys.executable, example, address, "*.csv", "m").wait() == 0
    part, validation = read_ratings(train).split(0.02)
    assert_same_bits(load(site.folder / "m"), BlockSVD().fit(part, validation=validation))


def test_the_kubernetes_volume_is_given_to_the_pods_user():
    documents = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    client = next(each for each in documents if each["metadata"]["name"] == "bsvd-client")
    pod = client["spec"]["template"]["spec"]
    (first,) = pod["initContainers"]
    user, rights = pod["securityContext"]["runAsUser"], first["securityContext"]
    assert first["command"][-1].startswith(f"chown {user}:{user} /data ")
    assert first["volumeMounts"][0] in pod["containers"][0]["volumeMounts"]
    assert (rights["runAsUser"], rights["runAsNonRoot"]) == (0, False)
    assert rights["capabilities"]["add"] == ["CHOWN"]


def test_the_commands_of_the_kubernetes_manifest_use_tls(site, fitted):
    """Each container's command runs here, with the image's paths and addresses mapped to ours."""
    documents = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    pods = {
        each["metadata"]["name"]: each["spec"]["template"]["spec"]
        for each in documents
        if each["kind"] == "Deployment"
    }
    for name, pod in pods.items():
        (container,) = pod["containers"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounts = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
        variables = {each["name"]: each["value"] for each in container["env"]}
        assert "secret" in mounts[variables["BSVD_TLS_DIR"]]
        assert name == "bsvd-scheduler" or "persistentVolumeClaim" in mounts["/data"]

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    ours = {"0.0.0.0": "127.0.0.1", "bsvd-scheduler": "127.0.0.1", "8786": port}
    site.use_tls()
    for name, more in {"bsvd-scheduler": [port], "bsvd-worker": []}.items():
        script, *words = pods[name]["containers"][0]["command"]
        site.start(ROOT / script.lstrip("/"), *(ours.get(word, word) for word in words), *more)
    command = DEPLOY / "with-tls.sh", *BSVD, "train", "r.csv", "--out", "m"
    subprocess.run(
        [*command, "--scheduler", f"tls://127.0.0.1:{port}"],
        env=site.env,
        cwd=site.folder,
        check=True,
    )
    assert_same_bits(load(site.folder / "m"), fitted)


def test_sigterm_leaves_no_worker_and_no_temporary_file(site):
    (scratch := site.folder / "tmp").mkdir()
    site.env["TMPDIR"] = str(scratch)
    command = site.start(*BSVD, "train", "r.csv", "--out", "m", "--epochs=99999", "--workers=1")
    wait_until(lambda: list(scratch.glob("bsvd-*/checkpoint.bsvd")), 120)
    children = psutil.Process(command.pid).children(recursive=True)
    command.terminate()
    assert command.wait(60) == 143
    running = psutil.wait_procs(children, 5)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in running)
    assert not [*scratch.glob("bsvd-*"), *scratch.glob("*/worker-*")]
    assert sorted(path.name for path in site.folder.iterdir()) == ["r.csv", "tmp"]


def test_another_interface_needs_tls(site):
    for script in ("scheduler.sh", "worker.sh"):
        process = site.start(DEPLOY / script, "127.0.0.2", stderr=subprocess.PIPE)
        assert "needs TLS" in process.communicate()[1]
        assert process.returncode == 2


def test_a_fit_whose_scheduler_died_says_so_and_resumes(site, train):
    site.env["DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"] = "3s"
    command = *BSVD, "train", "r.csv", "--out", "m", "--epochs", "100", "--checkpoint-dir", "c"
    address = site.cluster()
    first = site.start(*command, "--scheduler", address, stderr=subprocess.PIPE)
    wait_until((site.folder / "c" / "checkpoint.bsvd").exists, 90)
    site.processes[0].kill()
    assert "scheduler cannot be reached" in first.communicate(timeout=60)[1].splitlines()[-1]
    assert first.returncode == 2

    second = site.start(*command, "--scheduler", address, stderr=subprocess.PIPE)
    assert "cannot be reached" in second.communicate(timeout=60)[1]
    assert site.start(*command).wait() == 0
    assert_same_bits(load(site.folder / "m"), BlockSVD(n_epochs=100).fit(train))


@pytest.fixture
def hosts():
    """Four network namespaces, at 10.77.0.1 to 10.77.0.4, on a bridge in a fifth."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("network namespaces need root, iproute2 and nftables")
    switch, *names = (f"bsvd-{os.getpid()}-{n}" for n in range(5))
    if subprocess.run(["ip", "netns", "add", switch], check=False).returncode:
        pytest.skip("this machine does not allow network namespaces")
    commands = [f"-n {switch} link add br0 up type bridge"]
    for n, name in enumerate(names, 1):
        commands += [
            f"netns add {name}",
            f"-n {switch} link add port{n} up master br0 type veth peer name eth0 netns {name}",
            f"-n {name} address add 10.77.0.{n}/24 dev eth0",
            f"-n {name} link set eth0 up",
            f"-n {name} link set lo up",
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in (switch, *names):
            subprocess.run(["ip", "netns", "delete", name], check=False)


CUT_OFF_FIT = """
import sys
from distributed import Client
from bsvd_dask import BlockSVD
with Client(sys.argv[1]) as client:
    client.wait_for_workers(2)
    model = BlockSVD(n_blocks=4)
    model.fit("r.csv", callback=lambda r: r.epoch == 5 and input("halfway\\n")).save("m")
    print(len(client.nthreads()))
"""
CUT = """table inet cut {
    chain in { type filter hook input priority 0; iifname "eth0" drop; }
    chain out { type filter hook output priority 0; oifname "eth0" drop; }
}"""


def test_a_worker_whose_link_is_cut_changes_no_bit(hosts, site, fitted):
    site.use_tls()
    site.env |= {f"DASK_DISTRIBUTED__COMM__TIMEOUTS__{name}": "11s" for name in ("CONNECT", "TCP")}
    address, pipes = (
        site.cluster("10.77.0.1", hosts[:3]),
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    client = site.start(sys.executable, "-c", CUT_OFF_FIT, address, host=hosts[3], **pipes)
    assert client.stdout.readline() == "halfway\n"
    subprocess.run(
        ["ip", "netns", "exec", hosts[2], "nft", "-f", "-"], input=CUT, text=True, check=True
    )
    assert client.communicate("\n", timeout=240)[0].strip() == "1"
    assert_same_bits(load(site.folder / "m"), fitted)


@pytest.mark.parametrize(
    ("value", "command"), [("", "worker"), ("0", "worker"), ("1", "cuda worker"), ("no", "")]
)
def test_only_bsvd_gpu_1_starts_gpu_workers(tmp_path, value, command):
    (tmp_path / "dask").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "dask").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "BSVD_GPU": value}
    done = subprocess.run([DEPLOY / "worker.sh"], env=variables, capture_output=True, text=True)
    assert done.stdout.partition(" tcp:")[0] == command
    assert done.returncode == (0 if command else 2)
