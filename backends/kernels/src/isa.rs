//! Instruction sets, and the token that proves this CPU has one.

use std::fmt;
use std::str::FromStr;

/// An instruction set that there are kernels for. This CPU need not have it: see [`Isa`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Plain Rust, for any CPU.
    Portable,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// [`Self::Avx2`] and the 256-bit `vpdpbusd`.
    AvxVnni,
    /// [`Self::Avx512`] and the 512-bit `vpdpbusd`.
    Avx512Vnni,
    /// Any 64-bit Arm core.
    Neon,
    /// [`Self::Neon`] and `sdot`.
    NeonDot,
    /// [`Self::Avx2`] and AVX-512 F, BW, DQ and VL.
    Avx512,
    /// [`Self::NeonDot`] and `smmla`.
    NeonI8mm,
    /// [`Self::Avx512Vnni`] and Intel's matrix registers, on Linux.
    Amx,
}

impl InstructionSet {
    /// Every set, the slower before the faster.
    const ALL: [Self; 9] = [
        Self::Portable,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Amx,
        Self::Neon,
        Self::NeonDot,
        Self::NeonI8mm,
    ];

    /// The spelling that `--isa` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Amx => "amx",
            Self::Neon => "neon",
            Self::NeonDot => "neon-dot",
            Self::NeonI8mm => "neon-i8mm",
        }
    }

    fn is_available(self) -> bool {
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => Self::Avx2.is_available() && is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
                    && is_x86_feature_detected!("avx512dq")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => Self::Avx512.is_available() && is_x86_feature_detected!("avx512vnni"),
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Amx => Self::Avx512Vnni.is_available() && may_use_amx(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot => Self::Neon.is_available() && std::arch::is_aarch64_feature_detected!("dotprod"),
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm => Self::NeonDot.is_available() && std::arch::is_aarch64_feature_detected!("i8mm"),
            _ => false,
        }
    }
}

/// Proof that this CPU has an instruction set. Only detection makes one, so kernels may rely on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Isa(InstructionSet);

impl Isa {
    /// The kernels in plain Rust, which run anywhere.
    pub const PORTABLE: Self = Self(InstructionSet::Portable);

    /// The token for `set`, if this CPU has it.
    pub fn new(set: InstructionSet) -> Option<Self> {
        set.is_available().then_some(Self(set))
    }

    /// The fastest set that this CPU has.
    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::PORTABLE)
    }

    /// Every set that this CPU has, the slower before the faster.
    pub fn available() -> impl Iterator<Item = Self> {
        InstructionSet::ALL.into_iter().filter_map(Self::new)
    }

    /// Which set this is.
    pub fn set(self) -> InstructionSet {
        self.0
    }

    /// The spelling that `--isa` takes.
    pub fn name(self) -> &'static str {
        self.0.name()
    }

    /// Whether kernels may use AVX2, FMA and F16C, as they may under every later x86 set.
    pub fn has_avx2(self) -> bool {
        matches!(self.0, InstructionSet::Avx2 | InstructionSet::AvxVnni) || self.has_avx512()
    }

    /// Whether kernels may use NEON.
    pub fn has_neon(self) -> bool {
        matches!(self.0, InstructionSet::Neon | InstructionSet::NeonDot | InstructionSet::NeonI8mm)
    }

    pub(crate) fn has_avx512(self) -> bool {
        matches!(self.0, InstructionSet::Avx512 | InstructionSet::Avx512Vnni | InstructionSet::Amx)
    }

    /// Whether this is AVX2 on Zen or Zen 2, which multiply one vector of integers a cycle, and shift on another port.
    pub(crate) fn has_one_multiplier(self) -> bool {
        self.0 == InstructionSet::Avx2 && matches!(x86_family(), Some(0x17 | 0x18))
    }

    /// Whether this is VNNI on Zen 4, which multiplies 512 bits a cycle, and adds as many on other ports.
    pub(crate) fn is_zen_4(self) -> bool {
        self.0 == InstructionSet::Avx512Vnni && x86_family() == Some(0x19)
    }

    /// Whether this is VNNI on Zen 5, whose ports are twice as wide as Zen 4's.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn is_zen_5(self) -> bool {
        self.0 == InstructionSet::Avx512Vnni && x86_family() == Some(0x1a)
    }

    /// The lanes of the vectors that `dispatch!` gives.
    pub(crate) fn lanes(self) -> usize {
        if self.has_avx512() || self == Self::PORTABLE { 16 } else { 8 }
    }

    /// This set, or AVX2 in place of AVX-512.
    pub(crate) fn narrowed(self) -> Self {
        if self.has_avx512() { Self(InstructionSet::Avx2) } else { self }
    }

    /// This set, narrowed if `len` lanes would leave half of an AVX-512 vector idle.
    pub(crate) fn for_lanes(self, len: usize) -> Self {
        if len <= 8 { self.narrowed() } else { self }
    }
}

/// Whether the processor has AMX for bytes, and Linux lets this process use it. The first call asks for that.
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
#[allow(unsafe_code)]
fn may_use_amx() -> bool {
    const AMX_TILE_AND_INT8: u32 = 0b11 << 24;
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    static MAY: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let has_it = std::arch::x86_64::__cpuid_count(7, 0).edx & AMX_TILE_AND_INT8 == AMX_TILE_AND_INT8;
        // SAFETY: this request takes no pointer.
        has_it && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0
    });
    *MAY
}

#[cfg(target_arch = "x86_64")]
fn x86_family() -> Option<u32> {
    // A virtual machine takes long to answer.
    static SIGNATURE: std::sync::LazyLock<u32> = std::sync::LazyLock::new(|| std::arch::x86_64::__cpuid(1).eax);
    Some(((*SIGNATURE >> 8) & 0xf) + ((*SIGNATURE >> 20) & 0xff))
}

#[cfg(not(target_arch = "x86_64"))]
fn x86_family() -> Option<u32> {
    None
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Takes `auto`, or the name of a set that this CPU has.
impl FromStr for Isa {
    type Err = IsaError;

    fn from_str(name: &str) -> Result<Self, IsaError> {
        if name.eq_ignore_ascii_case("auto") {
            return Ok(Self::best());
        }
        let set = InstructionSet::ALL.into_iter().find(|set| set.name().eq_ignore_ascii_case(name));
        let set = set.ok_or_else(|| IsaError::Unknown(name.to_owned()))?;
        Self::new(set).ok_or(IsaError::Unavailable(set))
    }
}

/// Why a name gives no [`Isa`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IsaError {
    /// No instruction set has this name.
    Unknown(String),
    /// This CPU lacks the set.
    Unavailable(InstructionSet),
}

impl fmt::Display for IsaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown(name) => write!(f, "there is no instruction set named `{name}`")?,
            Self::Unavailable(set) => write!(f, "this CPU does not have `{}`", set.name())?,
        }
        let choices: Vec<_> = Isa::available().map(Isa::name).collect();
        write!(f, "\n  help: on this CPU, choose from auto, {}", choices.join(", "))
    }
}

impl std::error::Error for IsaError {}
