// Preloaded into a process on x86-64 Linux, this makes it see AMX, and runs the tile instructions that qcc uses.
//
// `cpuid` is made to fault, and the tile instructions fault anyway on a processor that lacks them. The process aborts
// wherever Intel's manual or Linux would have raised an exception.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, TILES = 8, MOST_ROWS = 16, MOST_BYTES = 64 };

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} Shapes;

static _Thread_local Shapes shapes;
static _Thread_local uint8_t tiles[TILES][MOST_ROWS][MOST_BYTES];
static atomic_bool is_permitted;

static void require(bool holds, const char *rule) {
    if (!holds) {
        fprintf(stderr, "AMX emulation: %s\n", rule);
        abort();
    }
}

static long system_call(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

// Takes the place of the C library's, to grant the permission that Linux would refuse here.
long syscall(long number, ...) {
    long operand[6];
    va_list list;
    va_start(list, number);
    for (int index = 0; index < 6; index++) operand[index] = va_arg(list, long);
    va_end(list);
    if (number == SYS_arch_prctl && operand[0] == REQUEST_PERMISSION && operand[1] == TILE_DATA) {
        is_permitted = true;
        return 0;
    }
    long result = system_call(number, operand[0], operand[1], operand[2], operand[3], operand[4], operand[5]);
    if (result >= 0 || result < -4095) return result;
    errno = (int)-result;
    return -1;
}

static void allow_cpuid(bool is_allowed) {
    require(system_call(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed, 0, 0, 0, 0) == 0, "cpuid cannot be trapped here");
}

static void on_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)saved[REG_RIP], "\x0f\xa2", 2) != 0) {
        signal(number, SIG_DFL);
        return;
    }
    uint32_t leaf = saved[REG_RAX], subleaf = saved[REG_RCX], a, b, c, d;
    allow_cpuid(true);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(false);
    if (leaf == 7 && subleaf == 0) d |= bit_AMX_TILE | bit_AMX_INT8;
    saved[REG_RAX] = a, saved[REG_RBX] = b, saved[REG_RCX] = c, saved[REG_RDX] = d;
    saved[REG_RIP] += 2;
}

static void configure(const void *operand) {
    memcpy(&shapes, operand, sizeof shapes);
    require(shapes.palette == 1 && shapes.start_row == 0, "the palette is not 1");
    for (int index = 0; index < 16; index++) {
        int rows = shapes.rows[index], bytes = shapes.row_bytes[index];
        require(rows <= (index < TILES ? MOST_ROWS : 0) && bytes <= MOST_BYTES, "a tile is too large");
        require((rows == 0) == (bytes == 0), "a tile is empty in one direction only");
    }
    memset(tiles, 0, sizeof tiles);
}

static void require_usable(int tile) {
    require(is_permitted, "Linux was not asked for the tiles");
    require(tile < TILES && shapes.rows[tile] > 0 && shapes.row_bytes[tile] % 4 == 0, "a tile has no valid shape");
}

static void multiply(int sums, int left, int right) {
    require_usable(sums), require_usable(left), require_usable(right);
    require(sums != left && sums != right && left != right, "a product names a tile twice");
    require(shapes.rows[sums] == shapes.rows[left] && shapes.row_bytes[sums] == shapes.row_bytes[right] &&
                shapes.row_bytes[left] == 4 * shapes.rows[right],
            "the shapes of a product do not agree");
    for (int row = 0; row < shapes.rows[sums]; row++) {
        uint32_t totals[MOST_BYTES / 4];
        memcpy(totals, tiles[sums][row], sizeof totals);
        for (int step = 0; step < shapes.rows[right]; step++) {
            const uint8_t *x = &tiles[left][row][4 * step];
            const int8_t *w = (const int8_t *)tiles[right][step];
            for (int lane = 0; lane < MOST_BYTES / 4; lane++, w += 4) {
                totals[lane] += x[0] * w[0] + x[1] * w[1] + x[2] * w[2] + x[3] * w[3];
            }
        }
        memcpy(tiles[sums][row], totals, shapes.row_bytes[sums]);
    }
}

static greg_t general_register(const greg_t *saved, int number) {
    static const int places[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                   REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    return saved[places[number]];
}

typedef struct {
    uint8_t *start;
    // The scaled index, which a tile's load or store takes as the bytes between rows.
    greg_t stride;
    int instruction_len;
} Address;

// The memory operand of the instruction at `code`, which has a three-byte VEX prefix.
static Address address(const uint8_t *code, const greg_t *saved) {
    int mode = code[4] >> 6, base = code[4] & 7;
    Address found = {.instruction_len = 5};
    if (base == 4) {
        int index = (code[5] >> 3 & 7) | (~code[1] >> 3 & 8);
        found.stride = index == 4 ? 0 : general_register(saved, index) * (1 << (code[5] >> 6));
        base = code[5] & 7;
        found.instruction_len++;
    }
    require(mode == 1 || (mode == 0 && base != 5), "this form of address is not emulated");
    found.start = (uint8_t *)general_register(saved, base | (~code[1] >> 2 & 8));
    if (mode == 1) found.start += (int8_t)code[found.instruction_len++];
    return found;
}

static void on_tile_instruction(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    // The opcode, then the two bits that stand for a prefix.
    enum { LDTILECFG = 0x490, STTILECFG = 0x491, TILESTORED = 0x4b2, TILELOADD = 0x4b3, TDPBUSD = 0x5e1 };
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)saved[REG_RIP];
    require(code[0] == 0xc4 && (code[1] & 31) == 2, "this is no tile instruction");
    int instruction = code[3] << 4 | (code[2] & 3), tile = code[4] >> 3 & 7;
    if (instruction == TDPBUSD) {
        multiply(tile, code[4] & 7, ~code[2] >> 3 & 15);
        saved[REG_RIP] += 5;
        return;
    }
    Address at = address(code, saved);
    saved[REG_RIP] += at.instruction_len;
    if (instruction == LDTILECFG) {
        configure(at.start + at.stride);
    } else if (instruction == STTILECFG) {
        memcpy(at.start + at.stride, &shapes, sizeof shapes);
    } else {
        require(instruction == TILELOADD || instruction == TILESTORED, "this instruction is not emulated");
        require_usable(tile);
        for (int row = 0; row < shapes.rows[tile]; row++) {
            uint8_t *memory = at.start + row * at.stride, *own = tiles[tile][row];
            bool loads = instruction == TILELOADD;
            memcpy(loads ? own : memory, loads ? memory : own, shapes.row_bytes[tile]);
        }
    }
}

__attribute__((constructor)) static void install(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_cpuid, .sa_flags = SA_SIGINFO}, NULL);
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_tile_instruction, .sa_flags = SA_SIGINFO}, NULL);
    allow_cpuid(false);
}
