#!/bin/sh
# Runs a command in a network of its own that has only loopback, so that Ray can reach nothing else.
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' - "$@"
