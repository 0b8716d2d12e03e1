LOCAL REAL shared[THREADS];
REAL greatest = -PLUS_INFINITY, total = 0;
FOR_OWN greatest = fmax(greatest, X(AT));
ALL_LANES(shared, greatest, fmax)
#if LOGARITHM
// The greatest elements each add exactly 1, beside which small terms would be rounded away.
REAL ones = 0;
FOR_OWN {
    const REAL shifted = X(AT) - greatest;
    if (shifted == 0) ones += 1;
    else total += exp(shifted);
}
ALL_LANES(shared, ones, SUM)
ALL_LANES(shared, total, SUM)
if (is_spare) return;
FOR_OWN SET_Y(AT, X(AT) - greatest - log1p(total + (ones - 1)));
#else
FOR_OWN total += exp(X(AT) - greatest);
ALL_LANES(shared, total, SUM)
if (is_spare) return;
FOR_OWN SET_Y(AT, exp(X(AT) - greatest) / total);
#endif
