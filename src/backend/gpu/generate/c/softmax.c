LOCAL REAL shared[THREADS];
REAL greatest = -PLUS_INFINITY, total = 0;
FOR_OWN(at) greatest = fmax(greatest, X(at));
ALL_LANES(shared, greatest, fmax)
FOR_OWN(at) total += exp(X(at) - greatest);
ALL_LANES(shared, total, SUM)
FOR_OWN(at) SET_Y(at, LOGARITHM ? X(at) - greatest - log(total) : exp(X(at) - greatest) / total);
