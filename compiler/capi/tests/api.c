// Every function of the C library, with right arguments and wrong ones.
#include <pthread.h>
#include <qcc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s (last error: %s)\n", __LINE__, #condition, qcc_last_error()); \
            exit(1); \
        } \
    } while (0)
#define WORKS(call) EXPECT((call) == QCC_STATUS_OK)
#define FAILS(call, status, words) EXPECT((call) == QCC_STATUS_##status && strstr(qcc_last_error(), words))

static const char SUM[] =
    "qir 1\n"
    "meta \"state\" = \"[[\\\"after\\\",\\\"before\\\"]]\"\n"
    "%x = input : f32[batch,2]\n"
    "%before = input : f32[1,2]\n"
    "%y = add(%x, %before)\n"
    "%after = reduce(%y) {kind=sum, axes=[0], keep_dims=true}\n"
    "output y = %y\n"
    "output after = %after\n";

static const float X[] = {1, 2, 3, 4}, BEFORE[] = {10, 20};
static const int64_t ONE_ROW[] = {1, 2}, TWO_ROWS[] = {2, 2};

static QccModel *load(void) {
    QccModel *model;
    WORKS(qcc_model_from_bytes(SUM, strlen(SUM), "cpu", 2, &model));
    return model;
}

static void loading_refuses(void) {
    QccModel *model = (QccModel *)X;
    FAILS(qcc_model_load("no-such-file.qcm", NULL, 0, &model), BAD_FILE, "no-such-file.qcm");
    EXPECT(model == NULL);
    FAILS(qcc_model_load(NULL, NULL, 0, &model), BAD_ARGUMENT, "`path` is null");
    FAILS(qcc_model_from_bytes(NULL, 5, NULL, 0, &model), BAD_ARGUMENT, "`bytes` is null");
    FAILS(qcc_model_from_bytes(SUM, (size_t)-1, NULL, 0, &model), BAD_ARGUMENT, "impossible size");
    FAILS(qcc_model_from_bytes(SUM, 0, NULL, 0, &model), BAD_MODEL, "empty");
    FAILS(qcc_model_from_bytes(SUM, 70, NULL, 0, &model), BAD_MODEL, "");
    FAILS(qcc_model_from_bytes(SUM, strlen(SUM), "abacus", 0, &model), BAD_ARGUMENT, "abacus");
    FAILS(qcc_model_from_bytes(SUM, strlen(SUM), NULL, (uint32_t)-1, &model), BAD_ARGUMENT, "1024");
    FAILS(qcc_model_from_bytes(SUM, strlen(SUM), NULL, 0, NULL), BAD_ARGUMENT, "`model` is null");
    qcc_model_free(NULL);
}

static void ports_are_described(const QccModel *model) {
    const QccPort *ports;
    size_t count;
    WORKS(qcc_model_inputs(model, &ports, &count));
    EXPECT(count == 2 && !strcmp(ports[0].name, "x") && ports[0].dtype == QCC_TYPE_F32 && ports[0].scale == 0);
    EXPECT(ports[0].rank == 2 && ports[0].shape[0] == -1 && ports[0].size == 0 && ports[1].size == 8);
    WORKS(qcc_model_outputs(model, &ports, &count));
    EXPECT(count == 2 && !strcmp(ports[1].name, "after"));
    FAILS(qcc_model_outputs(model, NULL, &count), BAD_ARGUMENT, "`ports`");
    FAILS(qcc_model_inputs(NULL, &ports, &count), BAD_ARGUMENT, "`model`");
}

static void *runs(void *model) {
    float y[4] = {0}, after[2] = {0};
    const double wide[] = {10, 20};
    QccInput in[] = {{X, sizeof X, 0, 2, TWO_ROWS}, {wide, sizeof wide, QCC_TYPE_F64, 0, NULL}};
    QccOutput out[] = {{.data = y, .capacity = 4}, {.data = after, .capacity = sizeof after}};
    FAILS(qcc_model_run(model, in, 2, out, 2), TOO_SMALL, "`y` has 16 bytes");
    EXPECT(out[0].size == 16 && out[0].rank == 2 && out[0].shape[0] == 2 && y[0] == 0 && after[0] == 0);
    out[0].capacity = sizeof y;
    WORKS(qcc_model_run(model, in, 2, out, 2));
    EXPECT(y[0] == 11 && y[3] == 24 && after[1] == 46);

    FAILS(qcc_model_run(model, in, 1, out, 2), BAD_DATA, "`x`");
    FAILS(qcc_model_run(model, in, 2, out, 3), BAD_DATA, "3 outputs");
    FAILS(qcc_model_run(model, NULL, 2, out, 2), BAD_ARGUMENT, "`inputs`");
    FAILS(qcc_model_run(model, in, 2, NULL, 2), BAD_ARGUMENT, "`outputs`");
    const int64_t negative[] = {-2, -2}, vast[] = {INT64_MAX, INT64_MAX}, other[] = {1, 4};
    const QccInput wrong[] = {
        {X, 12, 0, 2, TWO_ROWS}, {X, 16, 99, 2, TWO_ROWS}, {X, 16, 0, 999, TWO_ROWS}, {X, 16, 0, 0, NULL},
        {X, 16, 0, 2, negative}, {X, 16, 0, 2, vast},      {X, 16, 0, 2, other},
    };
    for (size_t index = 0; index < sizeof wrong / sizeof *wrong; index++) {
        in[0] = wrong[index];
        FAILS(qcc_model_run(model, in, 2, out, 2), BAD_DATA, "input `x`");
    }
    in[0] = (QccInput){NULL, 16, 0, 2, TWO_ROWS};
    FAILS(qcc_model_run(model, in, 2, out, 2), BAD_ARGUMENT, "`data` is null");
    return NULL;
}

static float step(QccStream *stream) {
    float y[2];
    QccInput in = {BEFORE, sizeof BEFORE, 0, 2, ONE_ROW};
    QccOutput out = {.data = y, .capacity = sizeof y};
    WORKS(qcc_stream_run(stream, &in, 1, &out, 1));
    return y[0];
}

static void streams_keep_state(void) {
    QccModel *model = load();
    QccStream *stream, *clone;
    WORKS(qcc_stream_new(model, &stream));
    qcc_model_free(model);
    const QccPort *ports;
    size_t inputs, outputs;
    WORKS(qcc_stream_inputs(stream, &ports, &inputs));
    WORKS(qcc_stream_outputs(stream, &ports, &outputs));
    EXPECT(inputs == 1 && outputs == 1 && !strcmp(ports[0].name, "y"));

    float y[2];
    QccOutput out = {.data = NULL, .capacity = sizeof y};
    QccInput in = {BEFORE, sizeof BEFORE, 0, 2, ONE_ROW};
    FAILS(qcc_stream_fetch(stream, &out, 1), BAD_ARGUMENT, "has not run");
    FAILS(qcc_stream_run(stream, &in, 1, &out, 1), BAD_ARGUMENT, "`data` is null");
    EXPECT(step(stream) == 10);
    out.capacity = 0;
    FAILS(qcc_stream_run(stream, &in, 1, &out, 1), TOO_SMALL, "8 bytes");
    out = (QccOutput){.data = y, .capacity = sizeof y};
    WORKS(qcc_stream_fetch(stream, &out, 1));
    EXPECT(y[0] == 20);

    WORKS(qcc_stream_clone(stream, &clone));
    WORKS(qcc_stream_reset(stream));
    EXPECT(step(clone) == 30 && step(stream) == 10);
    FAILS(qcc_stream_reset(NULL), BAD_ARGUMENT, "`stream`");
    qcc_stream_free(stream);
    qcc_stream_free(clone);
}

int main(void) {
    EXPECT(*qcc_version() && !*qcc_last_error());
    loading_refuses();
    QccModel *model = load();
    ports_are_described(model);
    pthread_t other;
    EXPECT(pthread_create(&other, NULL, runs, model) == 0);
    runs(model);
    pthread_join(other, NULL);
    qcc_model_free(model);
    streams_keep_state();
    return 0;
}
