/* Lets a host that includes foxi's header of this name compile against this library. */
#include "../onnxifi.h"
