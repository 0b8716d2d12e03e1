#include "model.h"

#include <ctype.h>
#include <onnxifi.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

static void append(Message *message, const void *data, size_t size) {
    if (size == 0) return;
    message->data = realloc(message->data, message->size + size);
    CHECK(message->data);
    memcpy(message->data + message->size, data, size);
    message->size += size;
}

static void append_varint(Message *message, uint64_t value) {
    do {
        unsigned char byte = (value & 0x7F) | (value > 0x7F ? 0x80 : 0);
        append(message, &byte, 1);
    } while (value >>= 7);
}

static void put_bytes(Message *message, int field, const void *data, size_t size) {
    append_varint(message, (uint64_t)field << 3 | 2);
    append_varint(message, size);
    append(message, data, size);
}

void put_integer(Message *message, int field, uint64_t value) {
    append_varint(message, (uint64_t)field << 3);
    append_varint(message, value);
}

void put_text(Message *message, int field, const char *text) { put_bytes(message, field, text, strlen(text)); }

void put_message(Message *message, int field, Message inner) {
    put_bytes(message, field, inner.data, inner.size);
    free(inner.data);
}

static size_t item_length(const char *item) { return strcspn(item, ","); }

static const char *next_item(const char *item) {
    item += item_length(item);
    return *item ? item + 1 : item;
}

static Message value_info(const char *name, uint64_t element_type, const char *sizes) {
    Message info = {0}, type = {0}, tensor = {0}, shape = {0};
    put_integer(&tensor, 1, element_type);
    if (sizes) {
        for (const char *size = sizes; *size; size = next_item(size)) {
            Message dimension = {0};
            if (isdigit((unsigned char)*size))
                put_integer(&dimension, 1, strtoull(size, NULL, 10));
            else
                put_bytes(&dimension, 2, size, item_length(size));
            put_message(&shape, 1, dimension);
        }
        put_message(&tensor, 2, shape);
    }
    put_message(&type, 1, tensor);
    put_text(&info, 1, name);
    put_message(&info, 2, type);
    return info;
}

void add_input(Message *graph, const char *name, uint64_t type, const char *shape) {
    put_message(graph, 11, value_info(name, type, shape));
}

void add_output(Message *graph, const char *name, uint64_t type, const char *shape) {
    put_message(graph, 12, value_info(name, type, shape));
}

void add_initializer(Message *graph, const char *name, uint64_t type, const char *shape, const void *data,
                     size_t size) {
    Message tensor = {0};
    for (const char *item = shape; *item; item = next_item(item)) put_integer(&tensor, 1, strtoull(item, NULL, 10));
    put_integer(&tensor, 2, type);
    put_text(&tensor, 8, name);
    put_bytes(&tensor, 9, data, size);
    put_message(graph, 5, tensor);
}

void add_node_with(Message *graph, const char *op_type, const char *inputs, const char *outputs, const char *attribute,
                   int64_t value) {
    Message node = {0};
    for (const char *name = inputs; *name; name = next_item(name)) put_bytes(&node, 1, name, item_length(name));
    for (const char *name = outputs; *name; name = next_item(name)) put_bytes(&node, 2, name, item_length(name));
    put_text(&node, 3, outputs);
    put_text(&node, 4, op_type);
    if (attribute) {
        enum { INTEGER_ATTRIBUTE = 2 };
        Message entry = {0};
        put_text(&entry, 1, attribute);
        put_integer(&entry, 3, (uint64_t)value);
        put_integer(&entry, 20, INTEGER_ATTRIBUTE);
        put_message(&node, 5, entry);
    }
    put_message(graph, 1, node);
}

void add_node(Message *graph, const char *op_type, const char *inputs, const char *outputs) {
    add_node_with(graph, op_type, inputs, outputs, NULL, 0);
}

Message model_of(Message graph, int opset) {
    Message model = {0}, import = {0};
    put_integer(&model, 1, 8);
    put_text(&graph, 2, "test");
    put_message(&model, 7, graph);
    put_integer(&import, 2, (uint64_t)opset);
    put_message(&model, 8, import);
    return model;
}

Message unary_model(const char *op_type, const char *shape) {
    Message graph = {0};
    add_input(&graph, "x", ONNXIFI_DATATYPE_FLOAT32, shape);
    add_node(&graph, op_type, "x", "y");
    add_output(&graph, "y", ONNXIFI_DATATYPE_FLOAT32, shape);
    return model_of(graph, 17);
}

Message binary_model(const char *op_type, uint64_t type, const char *shape) {
    Message graph = {0};
    add_input(&graph, "a", type, shape);
    add_input(&graph, "b", type, shape);
    add_node(&graph, op_type, "a,b", "y");
    add_output(&graph, "y", type, shape);
    return model_of(graph, 17);
}

Message gather_model(void) {
    const float table[] = {10, 20, 30};
    Message graph = {0};
    add_initializer(&graph, "table", ONNXIFI_DATATYPE_FLOAT32, "3", table, sizeof table);
    add_input(&graph, "index", ONNXIFI_DATATYPE_INT64, "1");
    add_node(&graph, "Gather", "table,index", "y");
    add_output(&graph, "y", ONNXIFI_DATATYPE_FLOAT32, "1");
    return model_of(graph, 17);
}

Message slow_model(void) {
    static float reversal[SLOW_COUNT];
    for (int row = 0; row < SLOW_SIDE; row++) reversal[row * SLOW_SIDE + SLOW_SIDE - 1 - row] = 1;
    Message graph = {0};
    add_initializer(&graph, "reversal", ONNXIFI_DATATYPE_FLOAT32, "128,128", reversal, sizeof reversal);
    add_input(&graph, "x", ONNXIFI_DATATYPE_FLOAT32, "128,128");
    add_node(&graph, "MatMul", "x,reversal", "mirrored");
    add_node(&graph, "MatMul", "reversal,mirrored", "turned");
    add_node(&graph, "MatMul", "turned,reversal", "flipped");
    add_node(&graph, "MatMul", "reversal,flipped", "y");
    add_output(&graph, "y", ONNXIFI_DATATYPE_FLOAT32, "128,128");
    return model_of(graph, 17);
}
