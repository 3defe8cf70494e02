// Where a sliding window lies on a channels-last image.
#pragma once

#include "device.cuh"

namespace qcc {

struct Axis {
    int size, out, kernel, stride, dilation, pad;

    QCC_INLINE int start(int position) const { return position * stride - pad; }

    QCC_INLINE bool is_padded() const { return pad > 0 || start(out - 1) + (kernel - 1) * dilation >= size; }

    QCC_INLINE bool is_trivial() const { return kernel == 1 && stride == 1 && !is_padded(); }

    // Folds to `true` where no window reaches the padding.
    QCC_INLINE bool holds(int position) const { return !is_padded() || u32(position) < u32(size); }

    // The output position whose `tap` reads input `position`, or -1.
    QCC_INLINE int reader(int position, int tap) const {
        const int distance = position + pad - tap * dilation;
        return distance >= 0 && distance % stride == 0 && distance / stride < out ? distance / stride : -1;
    }
};

// Pixels are counted through the whole batch. The corner may lie in the padding.
struct Corner {
    int pixel, y, x;
};

struct Window {
    Axis y, x;

    QCC_INLINE int taps() const { return y.kernel * x.kernel; }

    QCC_INLINE Corner corner(u32 out_pixel) const {
        if (y.is_trivial() && x.is_trivial()) return {int(out_pixel), 0, 0};
        const int image = out_pixel / u32(x.out * y.out);
        const int top = y.start(out_pixel / u32(x.out) % u32(y.out));
        const int left = x.start(out_pixel % u32(x.out));
        return {(image * y.size + top) * x.size + left, top, left};
    }

    QCC_INLINE int down(u32 tap) const { return tap / u32(x.kernel) * y.dilation; }
    QCC_INLINE int across(u32 tap) const { return tap % u32(x.kernel) * x.dilation; }
    QCC_INLINE int distance(int tap) const { return down(tap) * x.size + across(tap); }

    QCC_INLINE bool is_inside(const Corner& corner, int tap) const {
        return y.holds(corner.y + down(tap)) && x.holds(corner.x + across(tap));
    }

    // The input pixel under `tap` of an output pixel's window, or -1 in the padding.
    QCC_INLINE int input_pixel(int out_pixel, int tap) const {
        const Corner from = corner(out_pixel);
        return is_inside(from, tap) ? from.pixel + distance(tap) : -1;
    }

    // The output pixel whose `tap` reads an input pixel, or -1.
    QCC_INLINE int output_pixel(u32 in_pixel, u32 tap) const {
        const int image = in_pixel / u32(x.size * y.size);
        const int row = y.reader(in_pixel / u32(x.size) % u32(y.size), tap / u32(x.kernel));
        const int column = x.reader(in_pixel % u32(x.size), tap % u32(x.kernel));
        return row >= 0 && column >= 0 ? (image * y.out + row) * x.out + column : -1;
    }
};

}  // namespace qcc
