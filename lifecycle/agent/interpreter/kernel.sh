# The process behind a bash context. Its arguments are the descriptors of its requests and events.
__requests=$1 __events=$2 __options=
set --

# Under `set -e`, a failure must end the cell and not this shell, which holds the context's state. So it
# returns from each function in turn, and then from the cell, which is sourced.
trap '{
  __status=$? __last=$_
  [[ $- != *e* ]] || if [[ ${BASH_SOURCE-} ]]; then return $__status; else __settle; fi
  : "$__last"
} 2>/dev/null' ERR
trap '{ return 130; } 2>/dev/null' INT
set -E

# Puts aside the options that would stop or trace this loop. The next cell begins by setting them again.
__settle() {
  __options+=${-//[^evx]/}
  set +evx
}

while echo '{"type":"done"}' >&"$__events"; IFS= read -r -d '' -u "$__requests" __request; do
  __prelude=${__options:+"set -$__options; "} __options= __status=0
  eval "$__request"$'\n''{ __status=$?; __settle; } 2>/dev/null'
  __settle
  ((__status == 0)) || printf '{"type":"error","name":"ExitStatus","value":"%d","traceback":""}\n' "$__status" >&"$__events"
done
