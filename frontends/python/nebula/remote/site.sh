# What `nebula run` does on a cloud's machine. It needs only a POSIX shell and the usual tools.
#
# The arguments are the cloud's folder, the name of a function below, and that function's arguments.
# A function that takes RUN, the name of a run folder, keeps the worker's messages in RUN.log.

# Sets $state to idle, queued, running, died or "ended STATUS".
find_state() {
  if [ -s job ]; then
    find_job_state
  elif [ -s process ] && { read -r boot && read -r stat; } <process && is_alive; then
    state=running
  elif [ -s process ]; then
    # The shell that waited for it may not have noted its status yet.
    [ -s status ] || sleep 1
    find_ending
  else
    # A worker whose folder was deleted can save nothing, and would keep its device for ever.
    if is_alive; then kill -KILL "$pid"; fi
    state=idle
  fi
}

# Whether the process of $boot and $stat still runs. Its id alone may be another's by now.
is_alive() {
  pid=${stat%% *}
  [ -n "$pid" ] && now=$(cat "/proc/$pid/stat" 2>/dev/null) &&
    [ "$boot $(birth "$stat")" = "$(cat "$BOOT_ID") $(birth "$now")" ]
}

birth() {
  set -- ${1##*) }
  [ "$1" = Z ] || echo "${20}"
}

find_ending() {
  if [ -s status ]; then state="ended $(cat status)"; else state=died; fi
}

# Slurm's controller serves a whole cluster, so it is asked rarely unless the job's files change.
find_job_state() {
  read -r job <job
  signs="$job $(cat node status stopping 2>/dev/null)"
  now=$(date +%s)
  if [ "$signs" != "$signs_asked" ] || { [ -n "$queue" ] && [ "$now" -ge "$next_ask" ]; }; then
    jobs=$(squeue --all -h -u "$(id -u)" -o '%i %T' 2>/dev/null) || jobs="$job UNKNOWN"
    queue=$(echo "$jobs" | sed -n "s/^$job //p")
    signs_asked=$signs next_ask=$((now + 15))
    if [ -s status ] && [ "$queue" != PENDING ]; then next_ask=$((now + 1)); fi
  fi
  case $queue in
    '') find_ending ;;
    PENDING | REQUEUE* | SUSPENDED) state=queued ;;
    *) state=running ;;
  esac
}

is_active() {
  find_state
  [ "$state" = running ] || [ "$state" = queued ]
}

# look WORKER: prints lines of a name and a value.
look() {
  echo "system $(uname -sm)"
  echo "boot $(cat "$BOOT_ID")"
  for tool in tar gzip setsid; do
    command -v "$tool" >/dev/null || echo "lacks $tool"
  done
  if [ -d "../../workers/$1" ]; then echo "worker $1"; fi
  if command -v sbatch >/dev/null; then
    echo "sbatch found"
    for file in "${SLURM_CONF:-/etc/slurm/slurm.conf}" /etc/slurm-llnl/slurm.conf /run/slurm/conf; do
      if [ -e "$file" ] && [ -z "$SLURM_JOB_ID" ] && scontrol ping >/dev/null 2>&1; then
        echo "slurm answers"
      fi
    done
  fi
}

# Prints the number of free blocks, the number of all, and their size.
disk() { stat -f -c '%a %b %S' .; }

ports() { cat /proc/net/tcp /proc/net/tcp6 2>/dev/null || :; }

# version PROGRAM
version() {
  if command -v "$1"; then "$1" --version 2>&1 || :; fi
}

# install WORKER: unpacks it from the input. Another cloud may be doing the same.
install() {
  partial=../../workers/.$1.$$
  trap 'rm -rf "$partial"' EXIT
  mkdir -p "$partial" && tar -xmozf - -C "$partial" || exit
  mv -T "$partial" "../../workers/$1" || [ -d "../../workers/$1" ]
}

# unpack FOLDER
unpack() { mkdir -p "$1" && tar -xmozf - -C "$1"; }

# names FOLDER
names() { if [ -d "$1" ]; then ls -A "$1"; fi; }

# Runs the input, whose commands join files out of pieces.
assemble() {
  piece() { tail -c "+$(($2 + 1))" "$1" | head -c "$3"; }
  commands=$(cat) && set -e && eval "$commands"
}

# execute COMMAND...
execute() { "$@"; }

# narrate COMMAND...: prints its messages as they come, and last of all its exit status.
narrate() {
  "$@" 2>&1
  echo $?
}

# on_a_node OPTION...: runs the batch script in the input, and waits for what it prints.
on_a_node() {
  cat >trial.sh || exit
  sbatch "$@" --wait --time=5 --output=trial.out --error=trial.err trial.sh >/dev/null
  ending=$?
  [ ! -e trial.out ] || { cat trial.out && cat trial.err >&2; }
  rm -f trial.sh trial.out trial.err
  return "$ending"
}

# Ends a worker that no longer belongs to the run, and marks the files as unfit to start another.
discard() {
  rm -f ready
  while is_active; do
    if [ -s job ]; then scancel "$job"; else kill -KILL "$pid"; fi
    signs_asked=
    sleep 1
  done
  rm -f job process node status stopping
}

# Removes the cloud's folder, and the run's if no other cloud is in it.
remove() {
  discard
  own=${PWD##*/}
  cd .. && rm -rf "./$own" && { rmdir "$PWD" 2>/dev/null || :; }
}

# approve STAMP [RUN]: marks the files as fit. With RUN, it removes all other run folders.
approve() {
  for other in run-*; do
    case $other in "$2" | "$2.log") ;; *) [ -z "$2" ] || rm -rf "$other" ;; esac
  done
  echo "$1" | cat >ready
}

prepare_start() {
  if is_active; then exit; fi
  rm -f job process node status stopping
  echo "$(date '+%F %T') nebula run starts a worker" | cat >>"$1.log" || exit
}

# start RUN COMMAND...
start() {
  prepare_start "$1"
  log=$1.log
  shift
  setsid sh -c '"$@"; echo $? >status' sh \
    sh -c 'cat "$0" "/proc/$$/stat" >.process && mv .process process && exec "$@"' "$BOOT_ID" "$@" \
    </dev/null >>"$log" 2>&1 &
  while [ ! -e process ] && kill -0 $! 2>/dev/null; do sleep 0.1; done
  [ -e process ] || { tail -n 1 "$log" >&2 && exit 1; }
}

# submit RUN OPTION...: queues the batch script in the input.
submit() {
  script=$(cat) && prepare_start "$1" && printf '%s\n' "$script" | cat >batch.sh || exit
  log=$1.log
  shift
  job=$(sbatch "$@" --parsable --output="$log" --error="$log" batch.sh) && echo "${job%%;*}" >job
}

# Asks the worker to finish its step and save.
stop() {
  is_active || return 0
  if [ -s job ]; then
    scontrol update "JobId=$job" Requeue=0
    scancel --state=PENDING "$job"
    scancel --state=RUNNING --signal=USR1 "$job"
    date +%s >stopping
  else
    kill -USR1 "$pid"
  fi
  return 0
}

# watch RUN MARK: answers each line of offsets with the sections that copies.py names, each ended by
# MARK. The state is found first, so the files of a worker that has ended are whole.
watch() {
  while read -r log metrics evaluations; do
    find_state
    printf '%s\n%s\n' "$state" "$2"
    for file in ready node "$1/run.json"; do
      cat "$file" 2>/dev/null
      printf '\n%s\n' "$2"
    done
    ls -lni "$1/timeline.json" 2>/dev/null
    printf '\n%s\n' "$2"
    for part in "$log $1.log" "$metrics $1/metrics.jsonl" "$evaluations $1/eval.jsonl"; do
      tail -c "+$((${part%% *} + 1))" "${part#* }" 2>/dev/null
      printf '\n%s\n' "$2"
    done
  done
}

# hold RUN STEP: links the checkpoints after STEP into held/, where the worker will not remove them.
hold() {
  rm -rf held && mkdir held || exit
  cp "$1/run.json" held/ 2>/dev/null
  for step in "$1"/checkpoints/step-* "$1"/mirrors/*/checkpoints/step-*; do
    [ "${step##*-}" -gt "$2" ] 2>/dev/null || continue
    copy=held/${step#*/}
    { mkdir -p "$copy" && { ln "$step"/* "$copy" || cp "$step"/* "$copy"; }; } 2>/dev/null ||
      rm -rf "$copy"
  done
}

release() { rm -rf held; }

# pack FLAGS NAME...: prints an archive of those that exist, or nothing.
pack() {
  flags=$1
  shift
  for name; do
    shift
    if [ -e "$name" ]; then set -- "$@" "$name"; fi
  done
  # Status 1 means only that a file changed, as one does that loses a link.
  [ $# = 0 ] || tar "$flags" - -- "$@" || [ $? = 1 ]
}

# files FOLDER NAME...
files() {
  cd "$1" 2>/dev/null || return 0
  shift
  pack -cf "$@"
}

# outline RUN: all that is needed to choose among its checkpoints.
outline() {
  cd "$1" 2>/dev/null || return 0
  pack -czf run.json checkpoints/step-*/state.json shelved/checkpoints/step-*/state.json \
    mirrors/*/checkpoints/step-*/state.json
}

# timeline RUN
timeline() {
  cd "$1" 2>/dev/null || return 0
  pack -czf timeline.json
}

# results RUN
results() {
  cd "$1" 2>/dev/null || return 0
  pack -czf summary.json codecs.jsonl sites.jsonl events.out.tfevents.*
}

BOOT_ID=/proc/sys/kernel/random/boot_id
unset CDPATH stat queue signs_asked
umask 077
mkdir -p "$1" && cd "$1" || exit
shift
"$@"
