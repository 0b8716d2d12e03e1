#!/bin/sh
# Runs every test of the given programs, each in a process of its own so that a crash or a hang costs one test.
# TESTS keeps the tests whose name contains it, and those that match the pattern EXCEPT are left out.
# WRAPPER is put before each command, for instance valgrind.
passed=0
failed=0
for program in "$@"; do
    names=$("$program" --list) || { echo "FAIL $program does not start"; failed=$((failed + 1)); }
    for name in $names; do
        case $name in *"$TESTS"*) ;; *) continue ;; esac
        if [ -n "$EXCEPT" ] && echo "$name" | grep -Eq "$EXCEPT"; then continue; fi
        # shellcheck disable=SC2086
        if output=$(timeout 120 $WRAPPER "$program" "$name" 2>&1); then
            echo "ok   $name"
            passed=$((passed + 1))
        else
            printf 'FAIL %s (exit status %s)\n%s\n' "$name" "$?" "$output"
            failed=$((failed + 1))
        fi
    done
done
echo "$passed passed, $failed failed"
[ "$failed" -eq 0 ] && [ "$passed" -gt 0 ]
