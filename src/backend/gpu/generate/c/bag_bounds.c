// Turns the lengths or offsets of one part per group into where each bag starts, and then where the last one ends.
// Whatever the input, the bounds stay among the indices.
LOCAL i64 sums[THREADS];

const int part = GROUP, chunk = (BAGS + THREADS - 1) / THREADS;
const int first = min(THREAD * chunk, BAGS), end = min(first + chunk, BAGS);
const i64 count = INDEX_COUNT(part);
GLOBAL int *own = bounds + part * (BAGS + 1);

#if BY_LENGTH
i64 reached = 0;
for (int bag = first; bag < end; bag++) {
    const i64 length = GIVEN(part)[bag];
    if (length < 0) FAIL(NEGATIVE_LENGTH, length, bag);
    reached += min(max(length, (i64)0), (i64)0x7FFFFFFF);
}
sums[THREAD] = reached;
BARRIER();
reached = 0;
for (int earlier = 0; earlier < THREAD; earlier++) reached += sums[earlier];
for (int bag = first; bag < end; bag++) {
    own[bag] = (int)min(reached, count);
    reached += min(max((i64)GIVEN(part)[bag], (i64)0), (i64)0x7FFFFFFF);
}
if (THREAD == THREADS - 1 && reached != count) FAIL(WRONG_TOTAL_LENGTH, reached, count);
#else
for (int bag = first; bag < end; bag++) {
    const i64 offset = GIVEN(part)[bag];
    if (offset < (bag > 0 ? GIVEN(part)[bag - 1] : 0) || offset > count) FAIL(MISPLACED_BAG, offset, bag);
    own[bag] = (int)min(max(offset, (i64)0), count);
}
#endif
if (THREAD == 0) own[BAGS] = (int)count;
