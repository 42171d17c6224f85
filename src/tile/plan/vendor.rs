//! What differs between the makers' GPUs, and is reported by no API.

use cubecl::ir::DeviceIdentity;

const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;
/// The first device number of RDNA3's cards, and the processors that have RDNA3 built in.
const FIRST_RDNA3: u32 = 0x7440;
const INTEGRATED_RDNA3: [u32; 7] = [0x1114, 0x150e, 0x1586, 0x15bf, 0x15c8, 0x1900, 0x1901];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Apple,
    /// Xe2 and later, whose narrowest planes have 16 units.
    IntelXe2,
    EarlierIntel,
    /// Before RDNA3, which has no matrix instructions. AMD's own driver advertises them all the same.
    EarlierAmd,
    LaterAmd,
    Other,
}

impl Vendor {
    pub fn of(identity: &DeviceIdentity, narrowest_plane: u32) -> Self {
        // Under wgpu a fingerprint is `spirv_VENDOR_DEVICE`.
        let mut numbers = identity.fingerprint.split('_').skip(1).map(|it| it.parse::<u32>().ok());
        match (numbers.next().flatten(), numbers.next().flatten()) {
            _ if identity.name.to_lowercase().starts_with("apple") => Self::Apple,
            (Some(INTEL), _) if narrowest_plane >= 16 => Self::IntelXe2,
            (Some(INTEL), _) => Self::EarlierIntel,
            (Some(AMD), Some(device)) if device < FIRST_RDNA3 && !INTEGRATED_RDNA3.contains(&device) => {
                Self::EarlierAmd
            }
            (Some(AMD), _) => Self::LaterAmd,
            _ => Self::Other,
        }
    }

    /// The registers that a unit's sums and loads may take, of 256 or of 128. The compiler takes the rest for addresses.
    pub fn registers(self) -> usize {
        match self {
            Self::Apple | Self::IntelXe2 | Self::EarlierIntel => 112,
            Self::EarlierAmd | Self::LaterAmd | Self::Other => 232,
        }
    }

    /// A processor's half-precision multiply-adds in a cycle, by matrix instructions. Apple's run on its ordinary
    /// arithmetic. Those that are known to be slow get less than that, so that they have to win a timing.
    pub fn matrix_rate(self) -> usize {
        match self {
            Self::Apple => 256,
            Self::EarlierIntel | Self::EarlierAmd => 32,
            Self::IntelXe2 | Self::LaterAmd | Self::Other => 1_400,
        }
    }
}
