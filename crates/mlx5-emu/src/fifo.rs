//! A queue of bytes whose contents are always one slice.

#[derive(Clone, Debug, Default)]
pub(crate) struct ByteFifo {
    /// Never shrinks, so that growing the queue need not clear memory.
    storage: Vec<u8>,
    head: usize,
    tail: usize,
}

impl ByteFifo {
    pub fn bytes(&self) -> &[u8] {
        &self.storage[self.head..self.tail]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.head..self.tail]
    }

    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    /// Appends `len` bytes, for the caller to overwrite.
    #[inline]
    pub fn grow(&mut self, len: usize) -> &mut [u8] {
        if self.tail + len > self.storage.len() {
            self.make_room(len);
        }
        self.tail += len;
        &mut self.storage[self.tail - len..self.tail]
    }

    /// Leaves half of the storage free, so that moving costs a constant per byte.
    #[cold]
    fn make_room(&mut self, len: usize) {
        self.storage.copy_within(self.head..self.tail, 0);
        (self.head, self.tail) = (0, self.len());
        let wanted = 2 * (self.tail + len);
        if wanted > self.storage.len() {
            self.storage.resize(wanted, 0);
        }
    }

    /// Takes back the last `len` bytes.
    pub fn shrink(&mut self, len: usize) {
        self.tail -= len;
    }

    pub fn consume(&mut self, len: usize) {
        self.head += len;
        if self.head >= self.tail {
            self.clear();
        }
    }

    pub fn clear(&mut self) {
        (self.head, self.tail) = (0, 0);
    }
}
