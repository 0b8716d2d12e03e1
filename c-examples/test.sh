#!/bin/sh
# Checks what the examples print. Arguments: the folder of the programs, and the library.
programs=$1
library=$2
model=digits/digits.onnx
passed=0
failed=0

# expect STATUS TEXT PROGRAM ARGUMENT...
expect() {
    status=$1 text=$2 program=$3
    shift 3
    output=$("$programs/$program" "$@" 2>&1)
    case $?:$output in
        "$status":*"$text"*) passed=$((passed + 1)) ;;
        *)
            printf 'FAIL %s %s: expected status %s and "%s", found\n%s\n' "$program" "$*" "$status" "$text" "$output"
            failed=$((failed + 1))
            ;;
    esac
}

{ printf 'P5\n# as an image editor saves it\n8 8\n255\n' && tail -c 64 digits/sample-3.pgm; } >"$programs/commented.pgm"
printf 'P6 1 1 255 abc' >"$programs/tiny.ppm"
head -c 40 digits/sample-3.pgm >"$programs/cut.pgm"

expect 0 'answer: class 3,' classify "$library" $model digits/sample-3.pgm
expect 0 'answer: class 7,' classify "$library" $model digits/sample-7.pgm
expect 0 'answer: class 3,' classify "$library" $model "$programs/commented.pgm"
expect 1 'found [1, 3, 1, 1]' classify "$library" $model "$programs/tiny.ppm"
expect 1 'of its 64 values' classify "$library" $model "$programs/cut.pgm"
expect 1 'not a binary PGM or PPM' classify "$library" $model $model
expect 0 'input image: float32[batch, 1, 8, 8]' inspect $model
expect 0 'computed probabilities: [1, 10]' inspect $model
expect 1 'onnxInitGraph' inspect README.md
expect 0 'batch of 4: digit 1' serve $model
expect 0 'Conv' serve $model
expect 0 '9: 0.100' stream $model /dev/zero digits/sample-3.pgm
expect 1 'after "0.12.bias"' stream $model digits/sample-3.pgm digits/sample-3.pgm

echo "$passed passed, $failed failed"
[ "$failed" -eq 0 ]
