"""Inputs for `mxrec profile`, and ways to run it in this process."""

import contextlib
import io
import json

from mxrec._cli.main import main


def command(*arguments):
    """The exit status, the output and the errors."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            status = main(["profile", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue(), errors.getvalue()


def analysis(*arguments):
    """The JSON, with `ops` as each op's transports by its name."""
    status, output, errors = command("--json", *arguments)
    assert status == 0, errors
    result = json.loads(output)
    assert result["ops"][-1]["name"] == "Total"
    return result | {"ops": {op["name"]: op["transports"] for op in result["ops"]}}


def refusal(*arguments):
    status, output, errors = command(*arguments)
    assert status != 0 and output == "" and errors.count("\n") == 1, errors
    return errors


def link(transport, size, time):
    return {"Transport Type": transport, "Transit Size(MB)": size, "Transit Time(ms)": time}


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def write_traces(folder, exchanges, transport="TCP"):
    """Takes each rank's exchanges. The standard is 10 GB/s, and a packet is large over 2 MB."""
    probe = [[1_000_000, 126_000], [2_000_000, 250_000], [4_000_000, 400_000], [8_000_000, 900_000]]
    folder.mkdir(exist_ok=True)
    for rank, lines in enumerate(exchanges):
        transports = ["LOCAL" if peer == rank else transport for peer in range(len(exchanges))]
        header = {"format": "mxrec trace", "version": 1, "run": folder.name, "rank": rank}
        header |= {"transports": transports, "probe": {transport: probe}}
        text = "".join(json.dumps(line) + "\n" for line in [header, *lines, {"end": "done"}])
        (folder / f"rank-{rank}.jsonl").write_text(text)
    return folder
