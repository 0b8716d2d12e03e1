LOCAL TOTAL shared[THREADS];
TOTAL total = IDENTITY;
FOR_OWN(at) total = COMBINE(total, (TOTAL)X(at));
ALL_LANES(shared, total, COMBINE)
if (lane == 0 && line < LINES) SET_Y(line, RESULT(total));
