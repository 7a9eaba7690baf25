# Gives a job's login shell its GPUs where no hook can: qlogin, a bare qrsh, a classic prologue.
# It changes nothing outside a job.
if ($?PBS_JOBID || ! $?GPU_HOOKS_JOB) then
    eval "`/usr/bin/gpu-check env --starter --format csh </dev/null`"
endif
