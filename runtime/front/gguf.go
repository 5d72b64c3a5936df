package main

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
)

// GGUF's types of value.
const (
	typeUint8 = iota
	typeInt8
	typeUint16
	typeInt16
	typeUint32
	typeInt32
	typeFloat32
	typeBool
	typeString
	typeArray
	typeUint64
	typeInt64
	typeFloat64
)

const (
	ggufMagic       = "GGUF"
	maxStringBytes  = 16 << 20
	readBufferBytes = 64 << 10
)

const chatTemplateKey = "tokenizer.chat_template"

type fileHeader struct {
	metadata object
	tensors  []tensor
}

type tensor struct {
	Name  string   `json:"name"`
	Type  string   `json:"type"`
	Shape []uint64 `json:"shape"`
}

// tensorTypes names ggml's types.
var tensorTypes = map[uint32]string{
	0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0",
	10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 30: "BF16",
}

// readHeader adds the parameter count to the metadata. Without withArrays, arrays are skipped and
// read as null, as in Ollama's replies. Validating the model is the runtime's job.
func readHeader(path string, withArrays bool) (*fileHeader, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()

	r := &headerReader{source: bufio.NewReaderSize(file, readBufferBytes), withArrays: withArrays}
	if string(r.bytes(len(ggufMagic))) != ggufMagic {
		return nil, fmt.Errorf("%s is not a GGUF file", path)
	}
	if version := r.uint32(); version != 2 && version != 3 {
		return nil, fmt.Errorf("%s is GGUF version %d; only 2 and 3 are supported", path, version)
	}
	tensorCount := r.uint64()
	fieldCount := r.uint64()

	metadata := object{}
	r.repeat(fieldCount, func() {
		key := r.string()
		kind := r.uint32()
		metadata[key] = r.value(kind)
	})
	var tensors []tensor
	r.repeat(tensorCount, func() { tensors = append(tensors, r.tensor()) })
	metadata["general.parameter_count"] = countParameters(tensors)

	if r.err != nil {
		return nil, fmt.Errorf(
			"%s is damaged or cut short (%w); download or convert it again", path, r.err)
	}
	return &fileHeader{metadata, tensors}, nil
}

func countParameters(tensors []tensor) uint64 {
	var total uint64
	for _, t := range tensors {
		elements := uint64(1)
		for _, length := range t.Shape {
			elements *= length
		}
		total += elements
	}
	return total
}

// A headerReader keeps its first error and yields zeros after it.
type headerReader struct {
	source     *bufio.Reader
	withArrays bool
	err        error
}

func (r *headerReader) fail(err error) {
	if r.err == nil {
		r.err = err
	}
}

// repeat stops at the first error, since a damaged file may give any count.
func (r *headerReader) repeat(count uint64, read func()) {
	for range count {
		if r.err != nil {
			return
		}
		read()
	}
}

func (r *headerReader) bytes(count int) []byte {
	buffer := make([]byte, count)
	if r.err == nil {
		_, r.err = io.ReadFull(r.source, buffer)
	}
	return buffer
}

func (r *headerReader) skip(count uint64) {
	if r.err == nil {
		_, r.err = r.source.Discard(int(min(count, math.MaxInt)))
	}
}

// unsigned reads a little-endian integer of up to eight bytes.
func (r *headerReader) unsigned(size int) uint64 {
	var padded [8]byte
	copy(padded[:], r.bytes(size))
	return binary.LittleEndian.Uint64(padded[:])
}

func (r *headerReader) uint32() uint32 { return uint32(r.unsigned(4)) }
func (r *headerReader) uint64() uint64 { return r.unsigned(8) }

func (r *headerReader) string() string {
	length := r.uint64()
	if length > maxStringBytes {
		r.fail(fmt.Errorf("a string of %d bytes", length))
		return ""
	}
	return string(r.bytes(int(length)))
}

func (r *headerReader) skipString() {
	r.skip(r.uint64())
}

func (r *headerReader) tensor() tensor {
	t := tensor{Name: r.string()}
	dimensions := uint64(r.uint32())
	r.repeat(dimensions, func() { t.Shape = append(t.Shape, r.uint64()) })
	t.Type = cmp.Or(tensorTypes[r.uint32()], "unknown")
	r.skip(8) // the offset
	return t
}

func (r *headerReader) scalarSize(kind uint32) int {
	switch kind {
	case typeUint8, typeInt8, typeBool:
		return 1
	case typeUint16, typeInt16:
		return 2
	case typeUint32, typeInt32, typeFloat32:
		return 4
	case typeUint64, typeInt64, typeFloat64:
		return 8
	}
	r.fail(fmt.Errorf("a value of type %d", kind))
	return 0
}

// value returns every unsigned integer as a uint64.
func (r *headerReader) value(kind uint32) any {
	switch kind {
	case typeString:
		return r.string()
	case typeArray:
		return r.array()
	}

	bits := r.unsigned(r.scalarSize(kind))
	switch kind {
	case typeBool:
		return bits != 0
	case typeFloat32:
		return finite(math.Float32frombits(uint32(bits)))
	case typeFloat64:
		return finite(math.Float64frombits(bits))
	case typeInt8:
		return int8(bits)
	case typeInt16:
		return int16(bits)
	case typeInt32:
		return int32(bits)
	case typeInt64:
		return int64(bits)
	}
	return bits
}

func (r *headerReader) array() any {
	kind := r.uint32()
	count := r.uint64()
	switch {
	case count > math.MaxUint32 || kind == typeArray:
		r.fail(errors.New("an impossible array"))
	case r.withArrays:
		values := []any{}
		r.repeat(count, func() { values = append(values, r.value(kind)) })
		return values
	case kind == typeString:
		r.repeat(count, r.skipString)
	default:
		r.skip(count * uint64(r.scalarSize(kind)))
	}
	return nil
}

// finite turns what JSON cannot hold into null.
func finite[F float32 | float64](value F) any {
	if math.IsNaN(float64(value)) || math.IsInf(float64(value), 0) {
		return nil
	}
	return value
}
