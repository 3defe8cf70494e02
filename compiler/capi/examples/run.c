// Loads a model from bytes, runs it on raw values, and writes the first output's raw values.
//
//     cc run.c $(pkg-config --cflags --libs qcc) -o run
//     ./run model.qcm input.bin output.bin
//
// The model has one input and one output. A free axis, such as the batch, is taken as 1.
#include <qcc.h>
#include <stdio.h>
#include <stdlib.h>

static void check(QccStatus status) {
    if (status != QCC_STATUS_OK) {
        fprintf(stderr, "error: %s\n", qcc_last_error());
        exit(1);
    }
}

static void fail_on(const char *path) {
    perror(path);
    exit(1);
}

static void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END) != 0) fail_on(path);
    *size = (size_t)ftell(file);
    rewind(file);
    void *bytes = malloc(*size);
    if (!bytes || fread(bytes, 1, *size, file) != *size) fail_on(path);
    fclose(file);
    return bytes;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s MODEL INPUT OUTPUT\n", argv[0]);
        return 2;
    }
    size_t size, count;
    void *bytes = read_file(argv[1], &size);
    QccModel *model;
    check(qcc_model_from_bytes(bytes, size, NULL, 1, &model));
    free(bytes);

    const QccPort *ports;
    check(qcc_model_inputs(model, &ports, &count));
    int64_t shape[QCC_MAX_RANK];
    size_t rank = count > 0 ? ports[0].rank : 0;
    for (size_t axis = 0; axis < rank; axis++) shape[axis] = ports[0].shape[axis] < 0 ? 1 : ports[0].shape[axis];
    void *values = read_file(argv[2], &size);
    QccInput input = {.data = values, .size = size, .rank = rank, .shape = shape};

    // Without a buffer, a run only tells the output's size.
    QccOutput output = {0};
    QccStatus status = qcc_model_run(model, &input, 1, &output, 1);
    if (status == QCC_STATUS_TOO_SMALL) {
        output.data = malloc(output.size);
        output.capacity = output.size;
        status = qcc_model_run(model, &input, 1, &output, 1);
    }
    check(status);

    FILE *file = fopen(argv[3], "wb");
    if (!file || fwrite(output.data, 1, output.size, file) != output.size || fclose(file) != 0) fail_on(argv[3]);
    free(output.data);
    free(values);
    qcc_model_free(model);
    return 0;
}
