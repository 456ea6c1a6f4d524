"""The whole loop in real processes: a trainer, a server that follows it, and clients."""

import json
import pickle
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import mxrec
from tests.helpers import process_environment
from tests.saving.trainer import new_model
from tests.serving.servers import serving, wait_until

pytestmark = pytest.mark.slow

IDS = np.arange(100)
# It notes what each step predicts before it saves that step, so no served step lacks a note.
TRAINER = """
import os, sys
import keras, numpy as np, mxrec
from tests.saving.trainer import new_model, tables

folder, run = sys.argv[1:]
model, rng, ids = new_model(), np.random.default_rng(int(run)), np.arange(100)
if int(run):
    mxrec.restore_checkpoint(model, f"{folder}/saves")

class Note(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        tables(model)[0].table.remove(rng.integers(0, 100, 5))
        np.save(f"{folder}/draft.npy", model([ids, ids]))
        os.rename(f"{folder}/draft.npy", f"{folder}/{int(model.optimizer.iterations)}-{run}.npy")

save = mxrec.callbacks.Checkpoint(f"{folder}/saves", every_steps=1, delta=True, max_to_keep=1)
inputs, labels = list(rng.integers(0, 100, (2, 10**6))), rng.random(10**6)
model.fit(inputs, labels, batch_size=30, callbacks=[Note(), save], verbose=0, shuffle=False)
"""


def test_every_answer_is_that_of_a_saved_step_while_a_trainer_is_killed_and_resumed(tmp_path):
    model, stop = new_model(), tmp_path / "stop"
    mxrec.export_model(model, tmp_path / "served", live=True)
    np.save(tmp_path / "0-0.npy", model([IDS, IDS]))
    inputs = {each.name: IDS for each in model.inputs}
    follow = "--follow", tmp_path / "saves", "--poll-seconds", 0.02
    with serving(tmp_path / "served", *follow) as server:
        clients = [server.start_triton(each, stop) for each in ("grpc", "binary", "json")]
        try:
            for client in clients:
                client.stdin.write(pickle.dumps([("infer", "model", inputs, ["output_0"])]))
                client.stdin.close()
            for run, goal in enumerate((20, 80)):
                command = [sys.executable, "-c", TRAINER, tmp_path, str(run)]
                with subprocess.Popen(command, env=process_environment()) as trainer:
                    try:
                        wait_until(lambda goal=goal: server.metrics()["mxrec_step",] >= goal)
                    finally:
                        trainer.kill()
        finally:
            stop.touch()
            answers = [pickle.load(client.stdout) for client in clients]
            assert [client.wait() for client in clients] == [0] * 3
        last = mxrec.restore_checkpoint(model, tmp_path / "saves")
        wait_until(lambda: server.metrics()["mxrec_step",] == last)
        assert server.metrics()["mxrec_checkpoints_passed_over_total",] == 0, server.log()
    notes = {}
    for path in tmp_path.glob("*-*.npy"):
        notes.setdefault(int(path.name.split("-")[0]), []).append(np.load(path))
    for own in answers:
        steps = [step for _, step in own]
        assert steps == sorted(steps) and len(set(steps)) > 4
        for outputs, step in own:
            assert min(abs(outputs["output_0"] - each).max() for each in notes[step]) < 1e-6


def test_sigterm_lets_a_running_request_finish(tmp_path):
    model = new_model()
    mxrec.export_model(model, tmp_path, live=True)
    body = json.dumps({"inputs": {each.name: [1, 2] for each in model.inputs}}).encode()
    start = "POST /v1/models/clicks:predict HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"

    def is_closed():
        with socket.socket() as other:
            return other.connect_ex(address) != 0

    with serving(tmp_path, "--name", "clicks") as server:
        address = "127.0.0.1", int(server.http.split(":")[1])
        with socket.create_connection(address, 60) as client, client.makefile("rb") as answer:
            client.sendall(f"{start}Content-Length: {len(body)}\r\n\r\n".encode())
            assert b"100 Continue" in answer.readline()
            server.process.send_signal(signal.SIGTERM)
            wait_until(is_closed)
            client.sendall(body)
            assert answer.read().endswith(b'{"outputs": [[0.0], [0.0]]}')
        assert server.process.wait(60) == 0
