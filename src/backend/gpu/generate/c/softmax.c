LOCAL REAL shared[THREADS];
REAL greatest = -PLUS_INFINITY, total = 0;
FOR_OWN greatest = fmax(greatest, X(AT));
ALL_LANES(shared, greatest, fmax)
FOR_OWN total += exp(X(AT) - greatest);
ALL_LANES(shared, total, SUM)
if (is_spare) return;
FOR_OWN SET_Y(AT, LOGARITHM ? X(AT) - greatest - log(total) : exp(X(AT) - greatest) / total);
