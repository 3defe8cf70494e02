//! Descriptions of inputs and outputs.

use std::ffi::{CString, c_char};

use qcc::Port;
use qcc::ir::DType;

use crate::pointers::place;
use crate::status::{Result, c_text};

/// How elements are held, in the machine's byte order. A boolean is one byte, 0 or 1.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum QccType {
    Bool = 1,
    U8 = 2,
    I8 = 3,
    U16 = 4,
    I16 = 5,
    U32 = 6,
    I32 = 7,
    U64 = 8,
    I64 = 9,
    F16 = 10,
    F32 = 11,
    F64 = 12,
}

const TYPES: [(QccType, DType); 12] = [
    (QccType::Bool, DType::Bool),
    (QccType::U8, DType::U8),
    (QccType::I8, DType::I8),
    (QccType::U16, DType::U16),
    (QccType::I16, DType::I16),
    (QccType::U32, DType::U32),
    (QccType::I32, DType::I32),
    (QccType::U64, DType::U64),
    (QccType::I64, DType::I64),
    (QccType::F16, DType::F16),
    (QccType::F32, DType::F32),
    (QccType::F64, DType::F64),
];

pub(crate) fn dtype(code: u32) -> Option<DType> {
    TYPES.iter().find(|(own, _)| *own as u32 == code).map(|&(_, dtype)| dtype)
}

fn code(dtype: DType) -> u32 {
    TYPES.iter().find(|(_, own)| *own == dtype).map_or(0, |&(code, _)| code as u32)
}

/// One input or output of a model.
#[repr(C)]
pub struct QccPort {
    /// Its name, in UTF-8.
    pub name: *const c_char,
    /// A `QccType`.
    pub dtype: u32,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis, or -1 where it is free.
    pub shape: *const i64,
    /// The size of its values in bytes, or 0 if an axis is free.
    pub size: usize,
    /// If it is quantized, a stored value q means (q - zero_point) * scale. Otherwise this is 0.
    pub scale: f32,
    pub zero_point: i32,
}

/// Ports as both languages read them.
pub(crate) struct Ports {
    pub own: Vec<Port>,
    described: Vec<QccPort>,
    /// What `described` points into.
    _parts: Vec<(CString, Vec<i64>)>,
}

impl Ports {
    pub fn new(own: Vec<Port>) -> Self {
        let sizes = |port: &Port| port.ty.shape.iter().map(|dim| dim.fixed().map_or(-1, |size| size as i64)).collect();
        let parts: Vec<(CString, Vec<i64>)> = own.iter().map(|port| (c_text(&port.name), sizes(port))).collect();
        let describe = |(Port { ty, .. }, (name, shape)): (&Port, &(CString, Vec<i64>))| {
            let grid = ty.elem.per_tensor_grid().ok();
            QccPort {
                name: name.as_ptr(),
                dtype: code(ty.elem.dtype()),
                rank: shape.len(),
                shape: shape.as_ptr(),
                size: ty.element_count().unwrap_or(0) * ty.elem.dtype().size(),
                scale: grid.map_or(0.0, |grid| grid.scale()),
                zero_point: grid.map_or(0, |grid| grid.zero_point()),
            }
        };
        Self { described: own.iter().zip(&parts).map(describe).collect(), own, _parts: parts }
    }

    pub unsafe fn show(&self, ports: *mut *const QccPort, count: *mut usize) -> Result<()> {
        // SAFETY: the caller vouches for both pointers.
        let (ports, count) = unsafe { (place(ports, "ports")?, place(count, "count")?) };
        ports.write(self.described.as_ptr());
        count.write(self.described.len());
        Ok(())
    }
}
