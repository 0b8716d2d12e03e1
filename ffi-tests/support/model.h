/* Writes small ONNX models. Lists of names and sizes are strings with commas, such as "batch,4". */
#ifndef MODEL_H
#define MODEL_H

#include <stddef.h>
#include <stdint.h>

/* A protobuf message under construction. Start from {0}. */
typedef struct {
    unsigned char *data;
    size_t size;
} Message;

void put_integer(Message *message, int field, uint64_t value);
void put_text(Message *message, int field, const char *text);
/* Frees `inner`. */
void put_message(Message *message, int field, Message inner);

/* These add to a GraphProto. A null shape leaves even the rank open. */
void add_input(Message *graph, const char *name, uint64_t type, const char *shape);
void add_output(Message *graph, const char *name, uint64_t type, const char *shape);
void add_initializer(Message *graph, const char *name, uint64_t type, const char *shape, const void *data, size_t size);
void add_node(Message *graph, const char *op_type, const char *inputs, const char *outputs);
void add_node_with(Message *graph, const char *op_type, const char *inputs, const char *outputs, const char *attribute,
                   int64_t value);
/* Wraps a graph, which it frees, in a ModelProto. */
Message model_of(Message graph, int opset);

/* One operator from float x to float y, both of the given shape. */
Message unary_model(const char *op_type, const char *shape);
/* One operator from a and b to y, all of the given type and shape. */
Message binary_model(const char *op_type, uint64_t type, const char *shape);
/* float y[1] = {10, 20, 30}[int64 index[1]]. */
Message gather_model(void);
/* float y = x, both SLOW_SIDE x SLOW_SIDE, by enough matrix products that it is never a short run. */
Message slow_model(void);
enum { SLOW_SIDE = 128, SLOW_COUNT = SLOW_SIDE * SLOW_SIDE };

#endif
