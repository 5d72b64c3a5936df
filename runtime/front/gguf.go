package main

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
)

// readMetadata returns the scalar metadata of a GGUF file and its parameter count, for listings. Arrays are
// skipped and read as null, as in Ollama's replies. Validating the model is the runtime's job.
func readMetadata(path string) (object, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	r := &headerReader{source: bufio.NewReaderSize(file, 64<<10)}
	if string(r.bytes(4)) != "GGUF" {
		return nil, fmt.Errorf("%s is not a GGUF file", path)
	}
	if version := r.uint(4); version != 2 && version != 3 {
		return nil, fmt.Errorf("%s is GGUF version %d; only 2 and 3 are supported", path, version)
	}
	tensors, fields := r.uint(8), r.uint(8)
	metadata := object{}
	for ; fields > 0 && r.err == nil; fields-- {
		key := r.string()
		metadata[key] = r.value(r.uint(4))
	}
	var parameters uint64
	for ; tensors > 0 && r.err == nil; tensors-- {
		r.skip(r.uint(8))
		elements := uint64(1)
		for rank := r.uint(4); rank > 0 && r.err == nil; rank-- {
			elements *= r.uint(8)
		}
		parameters += elements
		r.skip(4 + 8) // type and offset
	}
	if r.err != nil {
		return nil, fmt.Errorf("%s is damaged or cut short (%w); download or convert it again", path, r.err)
	}
	metadata["general.parameter_count"] = parameters
	return metadata, nil
}

const (
	typeFloat32 = 6
	typeBool    = 7
	typeString  = 8
	typeArray   = 9
	typeFloat64 = 12

	maxStringBytes = 16 << 20
)

// scalarBytes is indexed by GGUF value type.
var scalarBytes = [...]uint64{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8}

// A headerReader keeps its first error and yields zeros after it.
type headerReader struct {
	source *bufio.Reader
	err    error
}

func (r *headerReader) fail(err error) {
	if r.err == nil {
		r.err = err
	}
}

func (r *headerReader) bytes(n uint64) []byte {
	buffer := make([]byte, n)
	if r.err == nil {
		_, r.err = io.ReadFull(r.source, buffer)
	}
	return buffer
}

func (r *headerReader) skip(n uint64) {
	if r.err == nil {
		_, r.err = r.source.Discard(int(min(n, math.MaxInt)))
	}
}

func (r *headerReader) uint(size uint64) uint64 {
	var padded [8]byte
	copy(padded[:], r.bytes(size))
	return binary.LittleEndian.Uint64(padded[:])
}

func (r *headerReader) string() string {
	length := r.uint(8)
	if length > maxStringBytes {
		r.fail(fmt.Errorf("a string of %d bytes", length))
		return ""
	}
	return string(r.bytes(length))
}

func (r *headerReader) scalarSize(kind uint64) uint64 {
	if kind >= uint64(len(scalarBytes)) || scalarBytes[kind] == 0 {
		r.fail(fmt.Errorf("a value of type %d", kind))
		return 1
	}
	return scalarBytes[kind]
}

func (r *headerReader) value(kind uint64) any {
	switch kind {
	case typeString:
		return r.string()
	case typeArray:
		r.skipArray()
		return nil
	}
	size := r.scalarSize(kind)
	bits := r.uint(size)
	switch kind {
	case typeBool:
		return bits != 0
	case typeFloat32:
		return finite(math.Float32frombits(uint32(bits)))
	case typeFloat64:
		return finite(math.Float64frombits(bits))
	case 1, 3, 5, 11: // the signed integers
		return int64(bits<<(64-8*size)) >> (64 - 8*size)
	}
	return bits
}

func (r *headerReader) skipArray() {
	kind, count := r.uint(4), r.uint(8)
	if count > math.MaxUint32 {
		r.fail(errors.New("an array of impossible length"))
	} else if kind != typeString {
		r.skip(count * r.scalarSize(kind))
		return
	}
	for ; count > 0 && r.err == nil; count-- {
		r.skip(r.uint(8))
	}
}

// finite turns what JSON cannot hold into null.
func finite[F float32 | float64](value F) any {
	if math.IsNaN(float64(value)) || math.IsInf(float64(value), 0) {
		return nil
	}
	return value
}
