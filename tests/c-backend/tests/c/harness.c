// Runs the model on each set of inputs from standard input, and writes its outputs to standard output.

#include <stdio.h>
#include <stdlib.h>

#include "model.c"

int main(void) {
    enum { INPUTS = sizeof model_input_bytes / 4 - 1, OUTPUTS = sizeof model_output_bytes / 4 - 1 };
    int8_t *inputs[INPUTS], *outputs[OUTPUTS];
    for (int i = 0; i < INPUTS; i++) inputs[i] = malloc(model_input_bytes[i]);
    for (int i = 0; i < OUTPUTS; i++) outputs[i] = malloc(model_output_bytes[i]);
    for (;;) {
        for (int i = 0; i < INPUTS; i++)
            if (fread(inputs[i], model_input_bytes[i], 1, stdin) != 1) return 0;
        model_run((const int8_t *const *)inputs, outputs);
        for (int i = 0; i < OUTPUTS; i++) fwrite(outputs[i], model_output_bytes[i], 1, stdout);
    }
}
