//! The fields of TFLite's tables that qcc reads or writes, a module for each table.
//! `KIND` is an options table's tag in the operator's union.

macro_rules! tables {
    ($($table:ident $(= $kind:literal)? {
        $($name:ident @ $slot:literal $(: $type:ty = $default:expr)?),* $(,)?
    })*) => {$(
        pub mod $table {
            $(pub const KIND: u8 = $kind;)?
            $(tables!(@field $name $slot $($type, $default)?);)*
        }
    )*};
    (@field $name:ident $slot:literal) => {
        pub const $name: super::Link = super::Link::link($slot);
    };
    (@field $name:ident $slot:literal $type:ty, $default:expr) => {
        pub const $name: super::Field<$type> = super::Field::new($slot, $default);
    };
}

use super::flatbuffer::{Field, Link};

tables! {
    model {
        VERSION @ 0: u32 = 0, OPERATOR_CODES @ 1, SUBGRAPHS @ 2, DESCRIPTION @ 3, BUFFERS @ 4,
        METADATA @ 6, SIGNATURES @ 7,
    }
    operator_code {
        SHORT_CODE @ 0: u8 = 0, CUSTOM_NAME @ 1, VERSION @ 2: i32 = 1, CODE @ 3: i32 = 0,
    }
    subgraph { TENSORS @ 0, INPUTS @ 1, OUTPUTS @ 2, OPERATORS @ 3, NAME @ 4 }
    buffer { DATA @ 0, OFFSET @ 1: u64 = 0, SIZE @ 2: u64 = 0 }
    metadata { NAME @ 0, BUFFER @ 1: u32 = 0 }
    signature { INPUTS @ 0, OUTPUTS @ 1, KEY @ 2, SUBGRAPH @ 4: u32 = 0 }
    signature_entry { NAME @ 0, TENSOR @ 1: u32 = 0 }
    tensor {
        SHAPE @ 0, TYPE @ 1: u8 = 0, BUFFER @ 2: u32 = 0, NAME @ 3, QUANTIZATION @ 4,
        IS_VARIABLE @ 5: u8 = 0, SPARSITY @ 6, SHAPE_SIGNATURE @ 7, HAS_RANK @ 8: u8 = 0,
        EXTERNAL_BUFFER @ 10: u32 = 0,
    }
    quantization { SCALES @ 2, ZERO_POINTS @ 3, DETAILS_KIND @ 4: u8 = 0, AXIS @ 6: i32 = 0 }
    operator {
        CODE_INDEX @ 0: u32 = 0, INPUTS @ 1, OUTPUTS @ 2, OPTIONS_KIND @ 3: u8 = 0, OPTIONS @ 4,
        CUSTOM_OPTIONS @ 5,
    }
    sparsity { ORDER @ 0, BLOCKED_AXES @ 1, LEVELS @ 2 }
    sparse_level {
        IS_LISTED @ 0: u8 = 0, DENSE_SIZE @ 1: i32 = 0, STARTS_KIND @ 2: u8 = 0, STARTS @ 3,
        PLACES_KIND @ 4: u8 = 0, PLACES @ 5,
    }
    sparse_indices { VALUES @ 0 }

    conv = 1 {
        PADDING @ 0: u8 = 0, STRIDE_W @ 1: i32 = 0, STRIDE_H @ 2: i32 = 0, ACTIVATION @ 3: u8 = 0,
        DILATION_W @ 4: i32 = 1, DILATION_H @ 5: i32 = 1,
    }
    depthwise = 2 {
        PADDING @ 0: u8 = 0, STRIDE_W @ 1: i32 = 0, STRIDE_H @ 2: i32 = 0, MULTIPLIER @ 3: i32 = 0,
        ACTIVATION @ 4: u8 = 0, DILATION_W @ 5: i32 = 1, DILATION_H @ 6: i32 = 1,
    }
    pool = 5 {
        PADDING @ 0: u8 = 0, STRIDE_W @ 1: i32 = 0, STRIDE_H @ 2: i32 = 0, WIDTH @ 3: i32 = 0,
        HEIGHT @ 4: i32 = 0, ACTIVATION @ 5: u8 = 0,
    }
    fully_connected = 8 {
        ACTIVATION @ 0: u8 = 0, WEIGHTS_FORMAT @ 1: u8 = 0, KEEP_DIMS @ 2: u8 = 0,
    }
    softmax = 9 { BETA @ 0: f32 = 0.0 }
    concatenation = 10 { AXIS @ 0: i32 = 0, ACTIVATION @ 1: u8 = 0 }
    add = 11 { ACTIVATION @ 0: u8 = 0, POWER_OF_TWO_SCALES @ 1: u8 = 1 }
    resize_bilinear = 15 { ALIGN_CORNERS @ 2: u8 = 0, HALF_PIXEL @ 3: u8 = 0 }
    reshape { NEW_SHAPE @ 0 }
    blocks { SIZE @ 0: i32 = 0 }
    depth_to_space = 94 { SIZE @ 0: i32 = 0 }
    shape = 55 { OUTPUT_TYPE @ 0: u8 = 0 }
    mul = 21 { ACTIVATION @ 0: u8 = 0 }
    gather = 23 { AXIS @ 0: i32 = 0, BATCH_DIMS @ 1: i32 = 0 }
    reducer = 27 { KEEP_DIMS @ 0: u8 = 0 }
    sub = 28 { ACTIVATION @ 0: u8 = 0, POWER_OF_TWO_SCALES @ 1: u8 = 1 }
    div = 29 { ACTIVATION @ 0: u8 = 0 }
    squeeze { AXES @ 0 }
    strided_slice = 32 {
        BEGIN_MASK @ 0: i32 = 0, END_MASK @ 1: i32 = 0, ELLIPSIS_MASK @ 2: i32 = 0,
        NEW_AXIS_MASK @ 3: i32 = 0, SHRINK_MASK @ 4: i32 = 0, END_IS_OFFSET @ 5: u8 = 0,
    }
    arg_max = 40 { OUTPUT_TYPE @ 0: u8 = 0 }
    arg_min = 57 { OUTPUT_TYPE @ 0: u8 = 0 }
    transpose_conv = 49 {
        PADDING @ 0: u8 = 0, STRIDE_W @ 1: i32 = 0, STRIDE_H @ 2: i32 = 0, ACTIVATION @ 3: u8 = 0,
    }
    fake_quant {
        MIN @ 0: f32 = 0.0, MAX @ 1: f32 = 0.0, BITS @ 2: i32 = 0, NARROW @ 3: u8 = 0,
    }
    pack { AXIS @ 1: i32 = 0 }
    lstm {
        ACTIVATION @ 0: u8 = 0, CELL_CLIP @ 1: f32 = 0.0, TIME_MAJOR @ 3: u8 = 0,
        DIAGONAL @ 5: u8 = 0,
    }
    resize_nearest = 74 { ALIGN_CORNERS @ 0: u8 = 0, HALF_PIXEL @ 1: u8 = 0 }
    leaky_relu = 75 { ALPHA @ 0: f32 = 0.0 }
    mirror_pad = 77 { SYMMETRIC @ 0: u8 = 0 }
    batch_matmul = 101 { TRANSPOSE_LEFT @ 0: u8 = 0, TRANSPOSE_RIGHT @ 1: u8 = 0 }
    cumsum = 102 { EXCLUSIVE @ 0: u8 = 0, REVERSE @ 1: u8 = 0 }
    if_options { THEN @ 0: i32 = 0, ELSE @ 1: i32 = 0 }
    while_options { CONDITION @ 0: i32 = 0, BODY @ 1: i32 = 0 }
    call_once { SUBGRAPH @ 0: i32 = 0 }
    var_handle { CONTAINER @ 0, NAME @ 1 }
    gelu = 116 { APPROXIMATE @ 0: u8 = 0 }
}

/// The values of a `PADDING` field.
pub mod padding {
    pub const SAME: u8 = 0;
    pub const VALID: u8 = 1;
}

/// The values of an `ACTIVATION` field.
pub mod activation {
    pub const NONE: u8 = 0;
    pub const RELU: u8 = 1;
    pub const RELU_N1_TO_1: u8 = 2;
    pub const RELU6: u8 = 3;
    pub const TANH: u8 = 4;
}
