//! The opaque pointers by which a program names the driver's objects.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::status::Error;

/// No handle is given out twice, so one that is stale or of the wrong kind is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// CUDA gives the smallest values a meaning of their own.
static NEXT: AtomicUsize = AtomicUsize::new(0x100);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn unique() -> Self {
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub struct Handles<T>(BTreeMap<Handle, T>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Handles<T> {
    pub fn add(&mut self, object: T) -> Handle {
        let handle = Handle::unique();
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<&T, Error> {
        self.0.get(&handle).ok_or(Error::INVALID_HANDLE)
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T, Error> {
        self.0.get_mut(&handle).ok_or(Error::INVALID_HANDLE)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T, Error> {
        self.0.remove(&handle).ok_or(Error::INVALID_HANDLE)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.0.iter().map(|(&handle, object)| (handle, object))
    }

    pub fn objects_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }
}

/// Indexing is for handles that the driver has already checked.
impl<T> Index<Handle> for Handles<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        &self.0[&handle]
    }
}

impl<T> IndexMut<Handle> for Handles<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        self.0.get_mut(&handle).expect("the handle has been checked")
    }
}
