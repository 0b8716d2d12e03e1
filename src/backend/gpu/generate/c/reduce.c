LOCAL TOTAL shared[THREADS];
TOTAL total = IDENTITY;
FOR_OWN total = COMBINE(total, (TOTAL)X(AT));
ALL_LANES(shared, total, COMBINE)
if (lane == 0 && !is_spare) SET_Y(line, RESULT(total));
