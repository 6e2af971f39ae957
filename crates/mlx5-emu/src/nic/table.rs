//! Objects by number.

use std::ops::Range;

use crate::{Error, Resource, Result};

struct Row<T> {
    value: T,
    /// Other objects that refer to this one.
    users: u32,
}

/// The number freed last is the next one given out, so that stale references to it show.
pub(super) struct Table<T> {
    resource: Resource,
    numbers: Range<u32>,
    rows: Vec<Option<Row<T>>>,
    free: Vec<u32>,
}

impl<T> Table<T> {
    pub fn new(resource: Resource, numbers: Range<u32>) -> Self {
        Self {
            resource,
            numbers,
            rows: Vec::new(),
            free: Vec::new(),
        }
    }

    pub fn len(&self) -> u32 {
        (self.rows.len() - self.free.len()) as u32
    }

    /// The number that [`Table::insert`] will use, if fewer than `limit` are in use.
    pub fn vacancy(&self, limit: u32) -> Result<u32> {
        let limit = limit.min(self.numbers.len() as u32);
        if self.len() >= limit {
            return Err(Error::Exhausted {
                resource: self.resource,
                limit,
            });
        }
        Ok(self.numbers.start + self.free.last().copied().unwrap_or(self.rows.len() as u32))
    }

    pub fn insert(&mut self, value: T) {
        let row = Some(Row { value, users: 0 });
        match self.free.pop() {
            Some(index) => self.rows[index as usize] = row,
            None => self.rows.push(row),
        }
    }

    pub fn remove(&mut self, number: u32) -> Result<T> {
        let (missing, resource) = (self.missing(number), self.resource);
        let index = self.index(number);
        let slot = self
            .rows
            .get_mut(index)
            .filter(|slot| slot.is_some())
            .ok_or(missing)?;
        let row = slot
            .take_if(|row| row.users == 0)
            .ok_or(Error::Busy { resource, number })?;
        self.free.push(index as u32);
        Ok(row.value)
    }

    #[inline]
    pub fn get(&self, number: u32) -> Option<&T> {
        Some(&self.rows.get(self.index(number))?.as_ref()?.value)
    }

    #[inline]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        Some(&mut self.row(number)?.value)
    }

    pub fn find(&mut self, number: u32) -> Result<&mut T> {
        let missing = self.missing(number);
        self.get_mut(number).ok_or(missing)
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        let rows = self.numbers.clone().zip(&self.rows);
        rows.filter_map(|(number, row)| row.as_ref().map(|_| number))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.rows.iter_mut().flatten().map(|row| &mut row.value)
    }

    /// Keeps an object from being removed until [`Table::release`].
    pub fn hold(&mut self, number: u32) {
        if let Some(row) = self.row(number) {
            row.users += 1;
        }
    }

    pub fn release(&mut self, number: u32) {
        if let Some(row) = self.row(number) {
            row.users -= 1;
        }
    }

    pub fn missing(&self, number: u32) -> Error {
        Error::NotFound {
            resource: self.resource,
            number,
        }
    }

    #[inline]
    fn row(&mut self, number: u32) -> Option<&mut Row<T>> {
        let index = self.index(number);
        self.rows.get_mut(index)?.as_mut()
    }

    #[inline]
    fn index(&self, number: u32) -> usize {
        number.wrapping_sub(self.numbers.start) as usize
    }
}
