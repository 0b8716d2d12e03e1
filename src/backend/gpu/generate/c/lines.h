// The frame of kernels that combine the elements of each line. LANES threads share a line, and the threads that are
// neighbours are those that read neighbouring elements: lanes of one line, or with ACROSS, one lane of many lines.
#define ROWS (THREADS / LANES)
#define LANE_STEP (ACROSS ? ROWS : 1)

const int lane = ACROSS ? THREAD / ROWS : THREAD % LANES;
const int line = GROUP * ROWS + (ACROSS ? THREAD % ROWS : THREAD / LANES);
// Threads beyond the last line have nothing to read, but must reach the barriers.
const int start = line < LINES ? LINE_START(line) : 0, length = line < LINES ? LENGTH : 0;

#define FOR_OWN(at) for (int position = lane, at; position < length && (at = start + ELEMENT(position), 1); position += LANES)

// Gives every lane the combination of `value` over its line. `shared` has one entry for each thread.
#if LANES == 1
#define ALL_LANES(shared, value, COMBINE)
#else
#define ALL_LANES(shared, value, COMBINE) \
    shared[THREAD] = value; \
    BARRIER(); \
    for (int reach = LANES / 2; reach > 0; reach /= 2) { \
        if (lane < reach) shared[THREAD] = COMBINE(shared[THREAD], shared[THREAD + reach * LANE_STEP]); \
        BARRIER(); \
    } \
    value = shared[THREAD - lane * LANE_STEP]; \
    BARRIER();
#endif

#define SUM(a, b) ((a) + (b))
