"""A real DDP job whose scaler first skips steps, and whose loss later does become NaN."""

JOB = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for step in range(1, 60):
        while step == 40 and not os.path.exists("go"):
            time.sleep(0.05)
        rows = torch.ones(2, 4)
        if dist.get_rank() == 1 and step in (20, 45):
            rows[0, 0] = float("nan")
        if step == 40:  # Nothing skips the next bad batch.
            print("the scale fell to", scaler.get_scale())
            scaler = torch.amp.GradScaler("cpu", enabled=False)
        with torch.autocast("cpu", torch.float16):
            loss = (model(rows).float() - 5).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        print(f"step {step} loss {loss.item():.4f} grad_norm {norm:.2f}")
    os._exit(0)  # gloo can abort while Python shuts down.
"""


def test_the_first_step_and_rank_are_named_and_skipped_steps_are_not(user):
    user.write("job.py", JOB)
    user.start("-n 2 job.py")
    user.await_log(1, "step 39 ")
    healthy = user("logs --rank 1").out
    assert "grad_norm inf" in healthy and "step 20 loss nan" in healthy
    assert not user("status --json").findings
    user.touch("go")
    result = user("attach --json")
    assert result.status == 0, result
    saved = user("explain --json", *map(str, user.home.glob("runs/*/attempt-1/rank-*.log")))
    for findings in (user("status --json").findings, saved.findings):
        (found,) = findings
        assert (found["kind"], found["ranks"]) == ("loss-not-finite", [1])
        assert "NaN since step 45, first on rank 1" in found["summary"]
