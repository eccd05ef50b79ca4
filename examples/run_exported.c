/* Runs a model that `ulna compile --format c` exported, on tensors in raw files.
 *
 *   ulna compile mobilenetv2_100.onnx -o build/model --format c --shape 1,3,224,224
 *   cc -Ibuild examples/run_exported.c build/model.o -pthread -o build/run
 *   build/run THREAD_COUNT INPUT_FILE... OUTPUT_FILE...
 */

#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(EXIT_FAILURE);
}

static void *allocate_bytes(size_t size) {
    void *memory = malloc(size ? size : 1);
    if (!memory) fail("malloc", "out of memory");
    return memory;
}

static void *read_tensor(const char *path, size_t size) {
    void *tensor = allocate_bytes(size);
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "cannot open the file");
    if (fread(tensor, 1, size, file) != size || fgetc(file) != EOF)
        fail(path, "the file does not have the size of the input");
    fclose(file);
    return tensor;
}

static void write_tensor(const char *path, const void *tensor, size_t size) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(tensor, 1, size, file) != size || fclose(file))
        fail(path, "cannot write the file");
}

int main(int argc, char **argv) {
    static const size_t input_sizes[] = MODEL_INPUT_BYTES;
    static const size_t output_sizes[] = MODEL_OUTPUT_BYTES;
    static const char *const output_names[] = MODEL_OUTPUT_NAMES;
    if (argc != 2 + MODEL_INPUT_COUNT + MODEL_OUTPUT_COUNT)
        fail("usage", "run THREAD_COUNT INPUT_FILE... OUTPUT_FILE...");
    int thread_count = atoi(argv[1]);
    char **input_paths = argv + 2;
    char **output_paths = input_paths + MODEL_INPUT_COUNT;

    const void *inputs[MODEL_INPUT_COUNT];
    void *outputs[MODEL_OUTPUT_COUNT];
    for (int index = 0; index < MODEL_INPUT_COUNT; index++)
        inputs[index] = read_tensor(input_paths[index], input_sizes[index]);
    for (int index = 0; index < MODEL_OUTPUT_COUNT; index++)
        outputs[index] = allocate_bytes(output_sizes[index]);
    void *workspace = allocate_bytes(model_get_workspace_size(thread_count));

    int status = model_run(inputs, outputs, workspace, thread_count);
    if (status == MODEL_ERROR_INVALID_ARGUMENT) fail("model_run", "invalid argument");
    if (status == MODEL_ERROR_INDEX_OUT_OF_RANGE) fail("model_run", "index out of range");

    for (int index = 0; index < MODEL_OUTPUT_COUNT; index++) {
        write_tensor(output_paths[index], outputs[index], output_sizes[index]);
        printf("%s\n", output_names[index]);
    }
    return EXIT_SUCCESS;
}
