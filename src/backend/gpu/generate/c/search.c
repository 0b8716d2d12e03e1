// The position of the best element of each line; -1 stands for a lane that has seen none.
#define VALUE(position) X(start + ELEMENT(position))
#define WINS(a, b) (BEATS(VALUE(a), VALUE(b)) || (!BEATS(VALUE(b), VALUE(a)) && (LAST ? (a) > (b) : (a) < (b))))
#define BETTER(a, b) ((b) < 0 || ((a) >= 0 && WINS(a, b)) ? (a) : (b))

LOCAL int shared[THREADS];
int best = -1;
FOR_OWN best = BETTER(position, best);
ALL_LANES(shared, best, BETTER)
if (lane == 0 && !is_spare) SET_Y(line, best);
