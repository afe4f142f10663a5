/* A GRU cell in C, run on npseq2seq's test vectors.

       npseq2seq vectors gru_cell --dtype float32 --out vectors.h
       cc -std=c99 -I. gru_cell.c -o gru_cell -lm
       ./gru_cell > results.txt
       npseq2seq verify vectors.h results.txt

   Compile with -DSUM_BIASES to plant a common mistake, and see it named. */
#include <math.h>
#include <stdlib.h>

#include "vectors.h"

typedef gru_cell_real real;

static real sigmoid(real x) { return 1 / (1 + (real)exp(-x)); }

/* One row of W x + b. */
static real affine(const real *w, const real *b, int row, const real *x, int size) {
    real sum = b ? b[row] : 0;
    for (int i = 0; i < size; i++) sum += w[row * size + i] * x[i];
    return sum;
}

/* One step for one member of the batch. The rows of r, z and n start at 0, H and 2H. */
static void step(const gru_cell_case *c, const real *x, const real *h, real *h_next) {
    const int I = c->input, H = c->hidden;
    for (int j = 0; j < H; j++) {
        real from_x[3], from_h[3];
        for (int gate = 0; gate < 3; gate++) {
            from_x[gate] = affine(c->weight_ih, c->bias_ih, gate * H + j, x, I);
            from_h[gate] = affine(c->weight_hh, c->bias_hh, gate * H + j, h, H);
        }
#ifdef SUM_BIASES
        from_x[2] += c->bias_hh[2 * H + j];
        from_h[2] -= c->bias_hh[2 * H + j];
#endif
        real r = sigmoid(from_x[0] + from_h[0]);
        real z = sigmoid(from_x[1] + from_h[1]);
        real n = (real)tanh(from_x[2] + r * from_h[2]);
        h_next[j] = (1 - z) * n + z * h[j];
    }
}

int main(void) {
    for (int number = 0; number < GRU_CELL_CASES; number++) {
        const gru_cell_case *c = &gru_cell_cases[number];
        real *h_next = (real *)malloc(sizeof(real) * c->batch * c->hidden);
        if (!h_next) return 1;
        for (int b = 0; b < c->batch; b++)
            step(c, c->x + b * c->input, c->h + b * c->hidden, h_next + b * c->hidden);
        gru_cell_print(number, "outputs/h_next", h_next, c->batch * c->hidden);
        free(h_next);
    }
    return 0;
}
