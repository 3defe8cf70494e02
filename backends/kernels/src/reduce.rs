//! Sums and extremes along an axis, and over sliding windows.

mod average_pool;
mod axis;
mod max_pool;
mod resample;
mod search;

use bytemuck::Pod;

pub use average_pool::average_pool;
pub use axis::{Fold, reduce};
pub use max_pool::max_pool;
pub use resample::Resample;
pub use search::Search;

/// A stored number.
trait Number: Pod + PartialOrd + Send + Sync {
    /// What sums are kept in: exact for codes.
    type Sum: Number + std::ops::Add<Output = Self::Sum>;

    const LEAST: Self;
    const GREATEST: Self;

    fn widen(self) -> Self::Sum;

    /// `sum - offset` as a float. Sums of floats have no offset.
    fn centered(sum: Self::Sum, offset: i32) -> f32;

    /// These two leave out a NaN. A comparison in their place becomes a masked store, which is very slow on AMD.
    fn greater(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
}

macro_rules! codes {
    ($($code:ty),*) => {$(
        impl Number for $code {
            type Sum = i32;

            const LEAST: Self = Self::MIN;
            const GREATEST: Self = Self::MAX;

            #[inline(always)]
            fn widen(self) -> i32 {
                self.into()
            }

            #[inline(always)]
            fn centered(sum: i32, offset: i32) -> f32 {
                sum.wrapping_sub(offset) as f32
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }
        }
    )*};
}
codes!(u8, i8, u16, i16, i32);

impl Number for f32 {
    type Sum = f32;

    const LEAST: Self = Self::NEG_INFINITY;
    const GREATEST: Self = Self::INFINITY;

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn centered(sum: f32, _: i32) -> f32 {
        sum
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        self.max(other)
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        self.min(other)
    }
}

/// Calls `function::<T>(..)` for the type `T` that a [`Storage`](crate::Storage) stands for.
macro_rules! for_storage {
    ($storage:expr, $function:ident $arguments:tt) => {
        match $storage {
            $crate::Storage::U8 => $function::<u8> $arguments,
            $crate::Storage::I8 => $function::<i8> $arguments,
            $crate::Storage::U16 => $function::<u16> $arguments,
            $crate::Storage::I16 => $function::<i16> $arguments,
            $crate::Storage::F32 => $function::<f32> $arguments,
        }
    };
}
use for_storage;

/// `sums[i] += values[i]`.
#[inline(always)]
fn add_to<T: Number>(sums: &mut [T::Sum], values: &[T]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum = *sum + value.widen();
    }
}
