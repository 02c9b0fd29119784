"""Real checkpoints, on two hosts that share a folder, through retries."""

import pytest

JOB = """
    import io, os, sys, warnings
    import safetensors, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file
    warnings.simplefilter("ignore")
    attempt, rank = int(os.environ["RANKTOP_ATTEMPT"]), int(os.environ["RANK"])
    if "--resume" in sys.argv and rank == 0:  # The other node hears of it only through the group.
        with safetensors.safe_open("out/model.safetensors", "pt") as file:
            assert isinstance(file, safetensors.safe_open)
            print("resumed from", file.get_tensor("w").item())
    dist.init_process_group("gloo")
    dist.barrier()
    state = {"w": torch.tensor([float(attempt)])}
    os.makedirs("out", exist_ok=True)
    if rank == 1:
        torch.save(state, "out/best")
        with open("out/opened.bin", "wb") as file:
            torch.save(state, file, _use_new_zipfile_serialization=False)
        torch.save(state, "out/draft")
        os.replace("out/draft", "out/renamed.pth")
    dcp.save({**state, f"own{rank}": torch.ones(1)}, checkpoint_id="out/dcp")
    if rank == 1:
        save_file(state, "out/model.safetensors")
    dist.barrier()
    os._exit(attempt == 1)
"""


@pytest.mark.slow
def test_a_restart_from_scratch_keeps_them_and_one_that_resumes_is_left_alone(user):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file

    def attempts_in(folder):
        states = [torch.load(folder / name) for name in ("best", "opened.bin", "renamed.pth")]
        states += [load_file(folder / "model.safetensors"), {"w": torch.zeros(1)}]
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(states[-1], checkpoint_id=folder / "dcp")
        return {state["w"].item() for state in states}

    user.write("job.py", JOB)
    result = user("run -H n1,n2 -n 1 --plain --max-restarts 1 job.py")
    assert result.status == 0, result
    (found,) = user("status --json").findings
    assert (found["kind"], found["hosts"] != []) == ("started-from-scratch", True)
    assert "--retry-args" in found["summary"] and found["summary"] in result.out
    kept = user.project / ".ranktop-kept/job-1"
    assert attempts_in(kept / "before-attempt-2/out") == {1}
    assert attempts_in(user.project / "out") == {2}

    result = user("retry --json -- --resume")
    assert (result.lines(0), result.findings) == (["resumed from 2.0"], []), result
    assert attempts_in(user.project / "out") == {3}
    assert [path.name for path in kept.iterdir()] == ["before-attempt-2"]


def test_the_latest_one_loaded_stands_for_the_older_but_what_setup_fetched_does_not(alone):
    script = """
        import os, sys, time
        open("fetched.pt").read()
        if "--resume" in sys.argv:
            open("last.pt").read()
        time.sleep(0.5)
        for name in ("best.pt", "last.pt"):
            with open(name, "w") as file:
                file.write(os.environ["RANKTOP_ATTEMPT"])
    """
    alone.write("job.py", script)
    assert alone("run --json --setup 'echo weights > fetched.pt' job.py").findings == []
    assert [found["kind"] for found in alone("retry --json").findings] == ["started-from-scratch"]
    assert alone("retry --json -- --resume").findings == []
    kept = (alone.project / ".ranktop-kept").rglob("*.pt")
    assert {path.name: path.read_text() for path in kept} == {"best.pt": "1", "last.pt": "1"}
