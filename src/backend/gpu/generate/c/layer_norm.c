// The variance comes from a second pass, since the mean of the squares cancels to noise when the mean is large. That
// pass also sums what is left of the mean, which is the first pass's rounding error.
LOCAL REAL shared[THREADS];
REAL mean = 0, drift = 0, variance = 0;
#if CENTERED
FOR_OWN mean += X(AT);
ALL_LANES(shared, mean, SUM)
mean /= LENGTH;
FOR_OWN drift += X(AT) - mean;
ALL_LANES(shared, drift, SUM)
drift /= LENGTH;
#endif
FOR_OWN variance += (X(AT) - mean - drift) * (X(AT) - mean - drift);
ALL_LANES(shared, variance, SUM)
const REAL factor = 1 / sqrt(variance / LENGTH + EPSILON);
if (is_spare) return;
FOR_OWN SET_Y(AT, (X(AT) - mean - drift) * factor * SCALE(position) + BIAS(position));
