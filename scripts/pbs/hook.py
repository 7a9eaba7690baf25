"""The PBS hook for a job's begin, launch, epilogue and end, and for exechost_periodic.

It only carries facts to the binaries, and their answers back to PBS.
"""

import json
import os
import subprocess
import time
from typing import Any, List

import pbs

PROLOG = "/usr/bin/gpu-prolog"
EPILOG = "/usr/bin/gpu-epilog"
CHECK = "/usr/bin/gpu-check"
REFUSED = 65
RETRY_DELAY_SECONDS = 10


def run(program: str, arguments: List[str], stdin: str = "") -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        program.split() + arguments,
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        check=False,
    )


def start(event: Any, stage: str) -> None:
    job = event.job
    resources = job.Resource_List
    description = {
        "user": str(job.euser),
        "run": str(job.run_version),
        "host": pbs.get_local_nodename(),
        "exec_host": str(job.exec_host2),
        "exec_vnode": str(job.exec_vnode),
        "select": str(job.schedselect),
        "resources": [[name, str(resources[name])] for name in resources.keys()],
        "device_order": event.env.get("CUDA_DEVICE_ORDER") if stage == "launch" else None,
    }
    result = run(PROLOG, ["pbs", stage, str(job.id)], json.dumps(description))
    if result.returncode == 0:
        for name, value in json.loads(result.stdout or "{}").items():
            # PBS cuts a value at a bare comma.
            event.env[name] = value.replace(",", "\\,")
        return
    if result.returncode == REFUSED:
        job.Hold_Types = pbs.hold_types("u")
    elif stage == "begin":
        # While PBS counts the GPU it tries again at once.
        update_counts(event, ["--turned-away"])
        # A job in a reservation comes back whatever the counts are.
        job.Execution_Time = int(time.time()) + RETRY_DELAY_SECONDS
        # After 21 tries, it would put on a hold that the job's owner can't lift.
        job.run_count = max(int(job.run_count or 0) - 1, 0)
    if stage == "launch":
        # Or the job would be deleted. A rejected begin requeues it anyway.
        job.rerun()
    event.reject(" ".join(result.stderr.split()))


def finish(job: Any) -> None:
    # A joined file is also the job's output, which may be its data.
    is_joined = str(job.Join_Path) in ("oe", "eo")
    file = job.in_ms_mom() and not job.interactive and not is_joined and job.stderr_file()
    call = ["pbs", "epilogue", str(job.id), str(job.euser)]
    run(EPILOG, [*call, file] if file else call)


def update_counts(event: Any, options: List[str]) -> None:
    result = run(CHECK, ["health", "--patrol", "--format", "pbs", *options])
    for change in [one for line in result.stdout.splitlines() for one in json.loads(line)]:
        name = change["vnode"]
        if name not in event.vnode_list:
            event.vnode_list[name] = pbs.vnode(name)
        vnode = event.vnode_list[name]
        if "offline" in change:
            vnode.state = pbs.ND_FREE
            vnode.comment = None
        else:
            try:
                vnode.resources_available[change["resource"]] = change["value"]
            except pbs.UnsetResourceNameError:
                pbs.logmsg(pbs.LOG_WARNING, f"the server has no resource {change['resource']}")


def main() -> None:
    event = pbs.event()
    # The hook runs on every node, and not all of them have gpu-hooks.
    if not os.path.exists(PROLOG.split()[0]):
        event.accept()
    if event.type == pbs.EXECJOB_BEGIN:
        start(event, "begin")
    elif event.type == pbs.EXECJOB_LAUNCH:
        start(event, "launch")
    elif event.type == pbs.EXECJOB_EPILOGUE:
        finish(event.job)
    elif event.type == pbs.EXECHOST_PERIODIC:
        update_counts(event, [])
    else:
        run(EPILOG, ["pbs", str(event.job.id)])
    event.accept()


main()
