"""Rank, size and device discovery."""

import json

import pytest
import tensorflow as tf

from mxrec import distributed

RANK, SIZE, LOCAL_SIZE = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
GETTERS = {
    RANK: distributed.get_rank_id,
    SIZE: distributed.get_rank_size,
    LOCAL_SIZE: distributed.get_local_rank_size,
}
without_gpus = pytest.mark.skipif(
    bool(tf.config.list_physical_devices("GPU")), reason="the devices are this host's GPUs"
)


@pytest.fixture(autouse=True)
def setenv(monkeypatch):
    for name in (*GETTERS, "RANK_TABLE_FILE", "CM_CHIEF_DEVICE", "CM_WORKER_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch.setenv


@pytest.fixture
def table(tmp_path, setenv):
    setenv("RANK_TABLE_FILE", str(tmp_path / "table.json"))
    return tmp_path / "table.json"


def entry(rank, device):
    return {"rank_id": rank, "device_id": device, "device_ip": "ignored"}


@pytest.mark.parametrize("name", GETTERS)
def test_variables_are_required_and_hold_digits_only(name, setenv):
    with pytest.raises(RuntimeError, match=f"^{name} "):
        GETTERS[name]()
    for value in "", " 1", "+1", "-1", "1.0", "1_0", "one", "٣":
        setenv(name, value)
        with pytest.raises(ValueError, match=f"^{name} "):
            GETTERS[name]()
    setenv(name, "012")
    assert GETTERS[name]() == 12


def test_only_the_rank_may_be_zero(setenv):
    for name in GETTERS:
        setenv(name, "0")
    assert distributed.get_rank_id() == 0
    for name in SIZE, LOCAL_SIZE:
        with pytest.raises(ValueError, match="at least 1"):
            GETTERS[name]()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "content",
    [
        {"server_list": [{"device": [entry("0", "6")]}, {"device": [entry("1", "4")]}]},
        {"version": "2.0", "rank_list": [entry(1, 4), entry(0, "6")]},
    ],
)
def test_both_shapes_of_table_are_read(content, encoding, table, setenv):
    table.write_text(json.dumps(content), encoding=encoding)
    assert distributed.get_rank_to_device_dict() == {0: 6, 1: 4}
    assert distributed.get_min_device_id() == 4
    setenv(RANK, "1")
    assert distributed.get_device_id() == 4
    setenv(LOCAL_SIZE, "4")
    setenv(RANK, "8")
    assert distributed.get_device_id() == 6
    setenv(RANK, "7")
    with pytest.raises(RuntimeError, match="Rank 7 has no device"):
        distributed.get_device_id()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "not JSON"),
        ('{"rank_list": [', "not JSON"),
        ([], "Expected `object`"),
        ({"rank_list": []}, "neither"),
        ({"server_list": [{}]}, "`device` - at `$.server_list[0]`"),
        ({"server_list": [{"device": []}]}, "server_list[0].device"),
        ({"rank_list": [entry(0, 0), {"rank_id": 1}]}, "`device_id` - at `$.rank_list[1]`"),
        ({"rank_list": [entry(0, 0), entry("0", 1)]}, "repeats rank 0"),
        ({"rank_list": [entry(True, 0)]}, "rank_list[0].rank_id"),
        ({"rank_list": [entry(0, -1)]}, "rank_list[0].device_id"),
    ],
)
def test_a_bad_table_is_named_with_its_entry(content, cause, table):
    if content is not None:
        table.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError) as error:
        distributed.get_rank_to_device_dict()
    assert str(table) in str(error.value) and cause in str(error.value)


@without_gpus
def test_without_a_table_the_chief_leads_this_hosts_devices(setenv):
    setenv("RANK_TABLE_FILE", "")
    setenv(LOCAL_SIZE, "8")
    assert distributed.get_rank_to_device_dict() == {rank: rank for rank in range(8)}
    setenv("CM_CHIEF_DEVICE", "6")
    setenv("CM_WORKER_SIZE", "4")
    assert distributed.get_rank_to_device_dict() == {0: 6, 1: 7, 2: 0, 3: 1}
    assert distributed.get_min_device_id() == 0


@without_gpus
@pytest.mark.parametrize(
    ("name", "value"),
    [("CM_CHIEF_DEVICE", "2"), ("CM_CHIEF_DEVICE", "x"), *[("CM_WORKER_SIZE", n) for n in "03"]],
)
def test_devices_that_the_host_lacks_are_refused(name, value, setenv):
    setenv(LOCAL_SIZE, "2")
    setenv(name, value)
    with pytest.raises(ValueError, match=name):
        distributed.get_rank_to_device_dict()


@without_gpus
def test_a_device_follows_the_launchers_local_rank(setenv):
    """Four ranks on two hosts, placed by node. Ranks 1 and 3 share a host."""
    setenv(LOCAL_SIZE, "2")
    for chief in 0, 1:
        setenv("CM_CHIEF_DEVICE", str(chief))
        for rank in range(4):
            setenv(RANK, str(rank))
            setenv("OMPI_COMM_WORLD_LOCAL_RANK", str(rank // 2))
            assert distributed.get_device_id() == (chief + rank // 2) % 2
