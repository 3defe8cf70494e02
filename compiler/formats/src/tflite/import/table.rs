//! Which function imports each of TFLite's operators.

use qcc_ir::Clamp;
use qcc_ir::ops::{BinaryKind, ReduceKind, UnaryKind};

use super::site::Site;
use super::{
    control, custom, elementwise as each, layers, lstm, movement as moves, scattering, selection, slicing, variables,
    windows,
};
use crate::tflite::file::fields::{add, div, mul, sub};
use crate::tflite::file::{Builtin, Code};
use qcc_ir::diagnostic::Result;

pub(super) type Import = fn(&mut Site<'_, '_>) -> Result<()>;

pub(super) fn importer(code: &Code) -> Option<Import> {
    match code {
        Code::Builtin(builtin) => builtin_importer(*builtin),
        Code::Custom(name) => custom::OPERATORS.iter().find(|entry| entry.0 == name).map(|entry| entry.1),
        Code::Unknown(_) => None,
    }
}

fn builtin_importer(builtin: Builtin) -> Option<Import> {
    use Builtin::*;
    Some(match builtin {
        CONV_2D => layers::conv,
        DEPTHWISE_CONV_2D => layers::depthwise,
        TRANSPOSE_CONV => layers::transpose_conv,
        RESIZE_BILINEAR => layers::resize_bilinear,
        RESIZE_NEAREST_NEIGHBOR => layers::resize_nearest,
        FULLY_CONNECTED => layers::fully_connected,
        BATCH_MATMUL => layers::batch_matmul,
        AVERAGE_POOL_2D => layers::average_pool,
        MAX_POOL_2D => layers::max_pool,
        SOFTMAX => layers::softmax,
        LOG_SOFTMAX => layers::log_softmax,
        L2_NORMALIZATION => layers::l2_normalization,
        UNIDIRECTIONAL_SEQUENCE_LSTM => lstm::import,

        MEAN => |site| layers::reduce(site, ReduceKind::Mean),
        SUM => |site| layers::reduce(site, ReduceKind::Sum),
        REDUCE_MAX | REDUCE_ANY => |site| layers::reduce(site, ReduceKind::Max),
        REDUCE_MIN | REDUCE_ALL => |site| layers::reduce(site, ReduceKind::Min),
        REDUCE_PROD => |site| layers::reduce(site, ReduceKind::Prod),
        ARG_MAX => |site| layers::arg_extreme(site, false),
        ARG_MIN => |site| layers::arg_extreme(site, true),
        TOPK_V2 => layers::top_k,
        CUMSUM => layers::cumulative_sum,

        QUANTIZE | DEQUANTIZE | DENSIFY => each::conversion,
        FAKE_QUANT => each::fake_quant,
        CAST => each::cast,

        ADD => |site| each::fused(site, BinaryKind::Add, add::ACTIVATION),
        SUB => |site| each::fused(site, BinaryKind::Sub, sub::ACTIVATION),
        MUL => |site| each::fused(site, BinaryKind::Mul, mul::ACTIVATION),
        DIV => |site| each::fused(site, BinaryKind::Div, div::ACTIVATION),
        FLOOR_DIV => |site| each::binary(site, BinaryKind::FloorDiv),
        FLOOR_MOD => |site| each::binary(site, BinaryKind::Mod),
        POW => |site| each::binary(site, BinaryKind::Pow),
        MINIMUM => |site| each::binary(site, BinaryKind::Min),
        MAXIMUM => |site| each::binary(site, BinaryKind::Max),
        PRELU => |site| each::binary(site, BinaryKind::Prelu),
        EQUAL => |site| each::binary(site, BinaryKind::Equal),
        NOT_EQUAL => |site| each::binary(site, BinaryKind::NotEqual),
        LESS => |site| each::binary(site, BinaryKind::Less),
        LESS_EQUAL => |site| each::binary(site, BinaryKind::LessEqual),
        GREATER => |site| each::binary(site, BinaryKind::Greater),
        GREATER_EQUAL => |site| each::binary(site, BinaryKind::GreaterEqual),
        LOGICAL_AND => |site| each::binary(site, BinaryKind::And),
        LOGICAL_OR => |site| each::binary(site, BinaryKind::Or),
        BITWISE_XOR => |site| each::binary(site, BinaryKind::Xor),
        SQUARED_DIFFERENCE => each::squared_difference,
        ADD_N => each::add_all,
        SELECT => |site| each::select(site, true),
        SELECT_V2 => |site| each::select(site, false),

        RELU => |site| each::clip(site, Clamp::RELU),
        RELU6 => |site| each::clip(site, Clamp::RELU6),
        RELU_N1_TO_1 => |site| each::clip(site, Clamp { min: -1.0, max: 1.0 }),
        RELU_0_TO_1 => |site| each::clip(site, Clamp { min: 0.0, max: 1.0 }),
        LEAKY_RELU => each::leaky_relu,
        GELU => each::gelu,
        ABS => |site| each::unary(site, UnaryKind::Abs),
        CEIL => |site| each::unary(site, UnaryKind::Ceil),
        COS => |site| each::unary(site, UnaryKind::Cos),
        ELU => |site| each::unary(site, UnaryKind::Elu),
        EXP => |site| each::unary(site, UnaryKind::Exp),
        FLOOR => |site| each::unary(site, UnaryKind::Floor),
        HARD_SWISH => |site| each::unary(site, UnaryKind::HardSwish),
        LOG => |site| each::unary(site, UnaryKind::Log),
        LOGICAL_NOT => |site| each::unary(site, UnaryKind::Not),
        LOGISTIC => |site| each::unary(site, UnaryKind::Sigmoid),
        NEG => |site| each::unary(site, UnaryKind::Neg),
        ROUND => |site| each::unary(site, UnaryKind::Round),
        RSQRT => |site| each::unary(site, UnaryKind::Rsqrt),
        SIGN => |site| each::unary(site, UnaryKind::Sign),
        SIN => |site| each::unary(site, UnaryKind::Sin),
        SQRT => |site| each::unary(site, UnaryKind::Sqrt),
        SQUARE => |site| each::unary(site, UnaryKind::Square),
        TANH => |site| each::unary(site, UnaryKind::Tanh),

        RESHAPE => moves::reshape,
        SQUEEZE => moves::squeeze,
        EXPAND_DIMS => moves::expand_dims,
        TRANSPOSE => moves::transpose,
        CONCATENATION => moves::concatenation,
        PACK => moves::pack,
        PAD | PADV2 => moves::pad,
        MIRROR_PAD => moves::mirror_pad,
        TILE => moves::tile,
        BROADCAST_TO => |site| moves::broadcast(site, [0, 1]),
        FILL => |site| moves::broadcast(site, [1, 0]),
        ZEROS_LIKE => moves::zeros_like,
        SHAPE => moves::shape,
        RANGE => moves::range,
        RANK => moves::rank,
        DEPTH_TO_SPACE => moves::depth_to_space,
        SPACE_TO_DEPTH => moves::space_to_depth,
        SPACE_TO_BATCH_ND => moves::space_to_batch,
        BATCH_TO_SPACE_ND => moves::batch_to_space,

        SLICE => slicing::slice,
        STRIDED_SLICE => slicing::strided_slice,
        REVERSE_V2 => slicing::reverse,
        SPLIT => slicing::split,
        SPLIT_V => slicing::split_by_sizes,
        UNPACK => slicing::unpack,
        GATHER => slicing::gather,
        GATHER_ND => slicing::gather_nd,
        EMBEDDING_LOOKUP => slicing::embedding_lookup,

        SCATTER_ND => scattering::scatter_nd,
        UNSORTED_SEGMENT_SUM => |site| scattering::segments(site, BinaryKind::Add),
        UNSORTED_SEGMENT_PROD => |site| scattering::segments(site, BinaryKind::Mul),
        UNSORTED_SEGMENT_MAX => |site| scattering::segments(site, BinaryKind::Max),
        UNSORTED_SEGMENT_MIN => |site| scattering::segments(site, BinaryKind::Min),
        DYNAMIC_UPDATE_SLICE => windows::update,

        WHERE => selection::places,
        UNIQUE => selection::unique,
        NON_MAX_SUPPRESSION_V4 => |site| selection::suppress(site, false),
        NON_MAX_SUPPRESSION_V5 => |site| selection::suppress(site, true),

        IF => control::branch,
        WHILE => control::repeat,
        CALL_ONCE => variables::start,
        VAR_HANDLE => variables::handle,
        READ_VARIABLE => variables::read,
        ASSIGN_VARIABLE => variables::assign,
        _ => return None,
    })
}
