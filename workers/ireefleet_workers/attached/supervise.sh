# Runs one tool on a board, in a folder of its own, and prints the files that it made as a tar.
# It needs only a POSIX shell. Above this text come `seconds`, `memory_kib`, `cached` (the entries
# of the cache that are used), `outputs`, and `tool`, a function. The node writes a line each second.
folder=$PWD

# sshd gives each command a process group, so this leaves nothing running.
abandon() {
  cd /
  rm -rf "$folder"
  kill -s KILL 0
}

answer() {
  echo "$1" >ended
  made=
  for name in log $outputs; do
    [ -f "$name" ] && made="$made $name"
  done
  echo "ireefleet answers"
  tar cf - ended $made
  sent=$?
  cd /
  rm -rf "$folder"
  trap '' TERM
  kill 0
  exit $sent
}

stop_tool() {
  echo "$1" >breach
  kill -s KILL "$tool_id"
}

listen() {
  while read -r _; do echo >heard; done
  abandon
}

# sshd may take hours to notice a cut connection, so silence counts as one.
watch() {
  elapsed=0 silent=0
  while sleep 1; do
    elapsed=$((elapsed + 1)) silent=$((silent + 1))
    [ -s heard ] && silent=0 && : >heard
    [ "$silent" -lt 15 ] || abandon
    [ -e ended ] && continue
    [ "$elapsed" -lt "$seconds" ] || stop_tool time
    while read -r key kib _; do
      [ "$key" = VmHWM: ] && [ "$kib" -gt "$memory_kib" ] && stop_tool memory
    done <"/proc/$tool_id/status"
  done
}

trap abandon PIPE HUP
for entry in $cached; do
  [ -f "../../cache/$entry/used" ] || answer missing
  echo >"../../cache/$entry/used"
done

ulimit -c 0
exec 3<&0
tool >log 2>&1 3<&- &
tool_id=$!
listen <&3 >/dev/null 2>&1 &
watch >/dev/null 2>&1 3<&- &
wait "$tool_id" 2>/dev/null
status=$?
[ -f breach ] && read -r status <breach
answer "$status"
