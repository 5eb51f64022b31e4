/* Stand-in for libnvcuvid.so.1: NVIDIA's parser and decoder interface on top of libavcodec.
 *
 * The parser does the decoding. For each packet it calls the client back as the real one does:
 * sequence (on a new format), decode (in bitstream order), display (in presentation order). A
 * picture can be mapped only if the client passed it to cuvidDecodePicture.
 *
 * Guesses about the real parser, which a run on a GPU has to confirm:
 *  - a packet holds one picture and is held until the next one, unless it has ENDOFPICTURE;
 *  - ENDOFSTREAM shows every waiting picture and forgets the format and the parameter sets;
 *  - DISCONTINUITY shows every waiting picture and remembers both;
 *  - a stream needs a surface for each reference frame and four more, and a decoder with fewer fails;
 *  - pictures libavcodec rejects (damaged, or leading pictures of an open GOP) are never shown.
 *
 * Settings (environment): STANDIN_ENGINES, STANDIN_AV1, STANDIN_STATS (capabilities to report);
 * STANDIN_SORT_PTS=1 (hand out timestamps in rising order, as NVIDIA's open Vulkan parser can);
 * STANDIN_PICTURE_PTS=0 (no timestamp in the decode callback, as in the SDK 11 header).
 * STANDIN_IDLE=1 does no work: it shows 8-bit 4:2:0 H.264 or HEVC pictures by their timestamps, with
 * no decoding and no pixels. STANDIN_PICTURE_MICROSECONDS is a sleep for each picture,
 * of which a process can have as many at once as there are engines.
 * STANDIN_EXIT_AT_DECODER=N ends the process when it makes its Nth decoder.
 * Faults: STANDIN_DECODE_ERROR (a CUresult for every picture), and STANDIN_CRASH_WIDTH and
 * STANDIN_HANG_WIDTH (a segfault, or no return, for pictures of that coded width; -1 for all).
 */
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include <ffnvcodec/dynlink_cuda.h>
#include <ffnvcodec/dynlink_nvcuvid.h>
#include <libavcodec/avcodec.h>
#include <libavutil/pixdesc.h>

#include "standin.h"

enum { SLOTS = 32, PICTURE_HANDLE = 1020 /* unused words of CodecReserved that carry a Picture* */ };

/* Shared by the parser that made it and the decoder it was submitted to. */
typedef struct { int owners, surfaces_needed; bool waiting, rejected; int64_t timestamp; AVFrame *frame; } Picture;

typedef struct {
    CUVIDPARSERPARAMS client;
    AVCodecContext *codec, *probe; /* probe decodes key frames early, to learn their format */
    AVCodecParserContext *headers;
    AVPacket *held;
    CUVIDEOFORMATEX format;
    Picture *slots[SLOTS];
    int next_slot, ready[SLOTS], ready_count;
    int64_t idle_timestamps[SLOTS]; /* by slot, and 0 for a free one */
} Parser;

typedef struct { CUVIDDECODECREATEINFO info; Picture *slots[SLOTS]; uint8_t *surface, *stats; } Decoder;

static const struct { enum AVCodecID id; int min_w, min_h, max_side, max_depth; bool has_444; } CODECS[] = {
    [cudaVideoCodec_MPEG1] = {AV_CODEC_ID_MPEG1VIDEO, 48, 16, 4080, 8},
    [cudaVideoCodec_MPEG2] = {AV_CODEC_ID_MPEG2VIDEO, 48, 16, 4080, 8},
    [cudaVideoCodec_MPEG4] = {AV_CODEC_ID_MPEG4, 48, 16, 2032, 8},
    [cudaVideoCodec_H264] = {AV_CODEC_ID_H264, 48, 16, 4096, 8},
    [cudaVideoCodec_HEVC] = {AV_CODEC_ID_HEVC, 144, 144, 8192, 12, true},
    [cudaVideoCodec_VP8] = {AV_CODEC_ID_VP8, 48, 16, 4096, 8},
    [cudaVideoCodec_VP9] = {AV_CODEC_ID_VP9, 128, 128, 8192, 12},
    [cudaVideoCodec_AV1] = {AV_CODEC_ID_AV1, 128, 128, 8192, 10},
};

static bool known(cudaVideoCodec codec) { return codec < FF_ARRAY_ELEMS(CODECS) && CODECS[codec].id; }

static void set_slot(Picture **slot, Picture *picture) {
    if (picture) picture->owners++;
    if (*slot && --(*slot)->owners == 0) {
        av_frame_free(&(*slot)->frame);
        free(*slot);
    }
    *slot = picture;
}

/* ---- Parser ---- */

static AVCodecContext *open_codec(cudaVideoCodec type) {
    const AVCodec *codec = avcodec_find_decoder(CODECS[type].id);
    AVCodecContext *context = avcodec_alloc_context3(codec);
    context->thread_count = 1;
    context->log_level_offset = AV_LOG_TRACE; /* silence */
    if (type == cudaVideoCodec_HEVC) context->err_recognition |= AV_EF_EXPLODE; /* or it hides all damage */
    if (!codec || avcodec_open2(context, codec, NULL) < 0) abort();
    return context;
}

static void close_stream(Parser *p) {
    avcodec_free_context(&p->codec);
    avcodec_free_context(&p->probe);
    av_parser_close(p->headers);
    av_packet_free(&p->held);
    for (int i = 0; i < SLOTS; i++) set_slot(&p->slots[i], NULL);
    *p = (Parser){.client = p->client};
}

/* Shows decoded pictures until at most `keep` wait. False if the client refused one. */
static bool show(Parser *p, int keep) {
    while (p->ready_count > keep) {
        int slot = p->ready[0];
        memmove(p->ready, p->ready + 1, --p->ready_count * sizeof *p->ready);
        Picture *shown = p->slots[slot];
        shown->waiting = false;
        if (standin_setting("STANDIN_SORT_PTS", 0))
            for (int i = 0; i < SLOTS; i++)
                if (p->slots[i] && p->slots[i]->waiting && p->slots[i]->timestamp < shown->timestamp)
                    FFSWAP(int64_t, p->slots[i]->timestamp, shown->timestamp);
        CUVIDPARSERDISPINFO info = {.picture_index = slot, .progressive_frame = 1, .timestamp = shown->timestamp};
        if (p->client.pfnDisplayPicture && !p->client.pfnDisplayPicture(p->client.pUserData, &info)) return false;
    }
    return true;
}

/* Collects libavcodec's output. A frame's pts is the slot its packet was given. */
static bool collect(Parser *p) {
    AVFrame *frame = av_frame_alloc();
    bool ok = true;
    while (ok && avcodec_receive_frame(p->codec, frame) == 0) {
        Picture *picture = frame->pts >= 0 && frame->pts < SLOTS ? p->slots[frame->pts] : NULL;
        if (!picture || picture->frame) continue;
        picture->frame = av_frame_clone(frame);
        p->ready[p->ready_count++] = frame->pts;
        ok = show(p, p->client.ulMaxDisplayDelay);
    }
    av_frame_free(&frame);
    return ok;
}

static bool drain(Parser *p) {
    avcodec_send_packet(p->codec, NULL);
    bool ok = collect(p) && show(p, 0);
    avcodec_flush_buffers(p->codec);
    for (int i = 0; i < SLOTS; i++) set_slot(&p->slots[i], NULL);
    p->ready_count = 0;
    return ok;
}

/* The format of the picture in `packet`, if it decodes on its own. */
static bool probe_format(Parser *p, const AVPacket *packet, CUVIDEOFORMAT *format) {
    AVFrame *f = av_frame_alloc();
    avcodec_send_packet(p->probe, packet);
    avcodec_send_packet(p->probe, NULL);
    bool found = avcodec_receive_frame(p->probe, f) == 0;
    if (found) {
        const AVPixFmtDescriptor *pixel = av_pix_fmt_desc_get(f->format);
        int block = p->client.CodecType == cudaVideoCodec_AV1 ? 2 : 16;
        memset(format, 0, sizeof *format);
        format->codec = p->client.CodecType;
        format->frame_rate.numerator = 30;
        format->frame_rate.denominator = 1;
        format->progressive_sequence = 1;
        format->min_num_decode_surfaces = FFMIN(p->probe->refs + 4, SLOTS);
        format->bit_depth_luma_minus8 = format->bit_depth_chroma_minus8 = pixel->comp[0].depth - 8;
        format->coded_width = FFALIGN(p->probe->coded_width, block); /* the stream's, not the size shown */
        format->coded_height = FFALIGN(p->probe->coded_height, block);
        format->display_area.right = f->width;
        format->display_area.bottom = f->height;
        format->chroma_format = pixel->nb_components == 1 ? cudaVideoChromaFormat_Monochrome
                                : pixel->log2_chroma_h    ? cudaVideoChromaFormat_420
                                : pixel->log2_chroma_w    ? cudaVideoChromaFormat_422
                                                          : cudaVideoChromaFormat_444;
        format->video_signal_description.video_full_range_flag = f->color_range == AVCOL_RANGE_JPEG;
        format->video_signal_description.color_primaries = f->color_primaries;
        format->video_signal_description.transfer_characteristics = f->color_trc;
        format->video_signal_description.matrix_coefficients = f->colorspace;
    }
    av_frame_free(&f);
    avcodec_flush_buffers(p->probe);
    return found;
}

/* False only if the first H.264 or HEVC slice says that nothing predicts from it. */
static bool is_reference(cudaVideoCodec codec, const uint8_t *data, int size) {
    for (int i = 0; i + 3 < size; i++) {
        if (data[i] || data[i + 1] || data[i + 2] != 1) continue;
        int header = data[i + 3], hevc_type = header >> 1 & 63;
        if (codec == cudaVideoCodec_H264 && ((header & 31) == 1 || (header & 31) == 5)) return header & 0x60;
        if (codec == cudaVideoCodec_HEVC && hevc_type < 32) return hevc_type > 14 || hevc_type % 2;
    }
    return true;
}

static bool decode_packet(Parser *p, AVPacket *packet) {
    uint8_t *unused;
    int unused_size;
    av_parser_parse2(p->headers, p->probe, &unused, &unused_size, packet->data, packet->size, 0, 0, 0);
    bool intra = p->headers->key_frame == 1 || p->headers->pict_type == AV_PICTURE_TYPE_I;

    CUVIDEOFORMAT *current = &p->format.format, format;
    if ((intra || !current->coded_width) && probe_format(p, packet, &format) && memcmp(&format, current, sizeof format)) {
        if (current->coded_width && !drain(p)) return false;
        memcpy(current, &format, sizeof format);
        if (!p->client.pfnSequenceCallback(p->client.pUserData, current)) {
            current->coded_width = 0;
            return false;
        }
    }
    if (!current->coded_width) { /* no picture yet, but perhaps parameter sets */
        packet->pts = -1;
        avcodec_send_packet(p->codec, packet);
        return collect(p);
    }

    int slot = p->next_slot++ % SLOTS;
    Picture *picture = malloc(sizeof *picture);
    *picture = (Picture){.waiting = true, .timestamp = packet->pts, .surfaces_needed = current->min_num_decode_surfaces};
    set_slot(&p->slots[slot], picture);
    CUVIDPICPARAMS params = {
        .PicWidthInMbs = current->coded_width / 16, .FrameHeightInMbs = current->coded_height / 16,
        .CurrPicIdx = slot, .nBitstreamDataLen = packet->size, .pBitstreamData = packet->data,
        .ref_pic_flag = is_reference(current->codec, packet->data, packet->size), .intra_pic_flag = intra};
    if (standin_setting("STANDIN_PICTURE_PTS", 1)) memcpy(params.Reserved, &packet->pts, sizeof packet->pts);
    if (current->codec == cudaVideoCodec_VP9) params.CodecSpecific.vp9.showFrame = 1;
    memcpy(&params.CodecSpecific.CodecReserved[PICTURE_HANDLE], &picture, sizeof picture);
    if (!p->client.pfnDecodePicture(p->client.pUserData, &params)) return false;

    packet->pts = slot;
    picture->rejected = avcodec_send_packet(p->codec, packet) < 0;
    return collect(p);
}

static bool decode_held(Parser *p) {
    bool ok = !p->held || decode_packet(p, p->held);
    av_packet_free(&p->held);
    return ok;
}

/* ---- The parser that does no work ---- */

enum { IDLE_DELAY = 16 }; /* no stream reorders further than this */

static bool idle_announce_format(Parser *p, const CUVIDSOURCEDATAPACKET *in) {
    AVCodecParserContext *headers = av_parser_init(CODECS[p->client.CodecType].id);
    AVCodecContext *context = avcodec_alloc_context3(NULL);
    uint8_t *unused;
    int unused_size;
    context->codec_id = CODECS[p->client.CodecType].id;
    headers->flags |= PARSER_FLAG_COMPLETE_FRAMES;
    av_parser_parse2(headers, context, &unused, &unused_size, in->payload, in->payload_size, 0, 0, 0);
    p->format.format = (CUVIDEOFORMAT){
        .codec = p->client.CodecType, .frame_rate = {30, 1}, .progressive_sequence = 1,
        .min_num_decode_surfaces = IDLE_DELAY + 4, .chroma_format = cudaVideoChromaFormat_420,
        .coded_width = headers->coded_width, .coded_height = headers->coded_height,
        .display_area = {.right = headers->width, .bottom = headers->height}};
    av_parser_close(headers);
    avcodec_free_context(&context);
    return p->client.pfnSequenceCallback(p->client.pUserData, &p->format.format);
}

static bool idle_show(Parser *p, int keep) {
    for (int64_t *waiting = p->idle_timestamps; p->ready_count > keep; p->ready_count--) {
        int first = -1;
        for (int i = 0; i <= IDLE_DELAY; i++)
            if (waiting[i] && (first < 0 || waiting[i] < waiting[first])) first = i;
        CUVIDPARSERDISPINFO info = {.picture_index = first, .progressive_frame = 1, .timestamp = waiting[first]};
        waiting[first] = 0;
        if (!p->client.pfnDisplayPicture(p->client.pUserData, &info)) return false;
    }
    return true;
}

static bool idle_parse(Parser *p, const CUVIDSOURCEDATAPACKET *in) {
    if (in->payload_size) {
        if (!p->format.format.coded_width && !idle_announce_format(p, in)) return false;
        CUVIDPICPARAMS params = {0};
        while (p->idle_timestamps[params.CurrPicIdx]) params.CurrPicIdx++;
        p->idle_timestamps[params.CurrPicIdx] = in->timestamp;
        p->ready_count++;
        memcpy(params.Reserved, &in->timestamp, sizeof in->timestamp);
        if (!p->client.pfnDecodePicture(p->client.pUserData, &params)) return false;
    }
    if (!(in->flags & CUVID_PKT_ENDOFSTREAM)) return idle_show(p, IDLE_DELAY);
    p->format.format.coded_width = 0;
    return idle_show(p, 0);
}

/* ---- The parser's entry points ---- */

int cuvidCreateVideoParser(CUvideoparser *handle, CUVIDPARSERPARAMS *client) {
    NOTE("codec=%d delay=%u", client->CodecType, client->ulMaxDisplayDelay);
    if (!known(client->CodecType)) return NOT_SUPPORTED;
    Parser *p = *handle = calloc(1, sizeof *p);
    p->client = *client;
    return OK;
}

int cuvidDestroyVideoParser(CUvideoparser handle) {
    NOTE("%p", handle);
    close_stream(handle);
    free(handle);
    return OK;
}

int cuvidParseVideoData(CUvideoparser handle, CUVIDSOURCEDATAPACKET *in) {
    NOTE("flags=%#lx size=%lu pts=%lld", in->flags, in->payload_size, in->timestamp);
    Parser *p = handle;
    if (standin_is_idle()) return idle_parse(p, in) ? OK : UNKNOWN;
    if (!p->codec) {
        p->codec = open_codec(p->client.CodecType);
        p->probe = open_codec(p->client.CodecType);
        p->headers = av_parser_init(p->codec->codec_id);
        p->headers->flags |= PARSER_FLAG_COMPLETE_FRAMES;
    }
    bool ok = decode_held(p);
    if (ok && in->flags & CUVID_PKT_DISCONTINUITY) ok = drain(p);
    if (ok && in->payload && in->payload_size) {
        p->held = av_packet_alloc();
        if (av_new_packet(p->held, in->payload_size) < 0) abort();
        memcpy(p->held->data, in->payload, in->payload_size);
        p->held->pts = in->timestamp;
    }
    if (ok && in->flags & (CUVID_PKT_ENDOFPICTURE | CUVID_PKT_ENDOFSTREAM)) ok = decode_held(p);
    if (in->flags & CUVID_PKT_ENDOFSTREAM) {
        ok = ok && drain(p);
        close_stream(p);
    }
    return ok ? OK : UNKNOWN;
}

/* ---- Decoder ---- */

int cuvidGetDecoderCaps(CUVIDDECODECAPS *caps) {
    cudaVideoCodec codec = caps->eCodecType;
    NOTE("codec=%d", codec);
    if (!standin_has_context()) return INVALID_CONTEXT;
    memset(&caps->bIsSupported, 0, sizeof *caps - offsetof(CUVIDDECODECAPS, bIsSupported));
    bool is_444 = caps->eChromaFormat == cudaVideoChromaFormat_444, deep = caps->nBitDepthMinus8;
    if (!known(codec) || (int)caps->nBitDepthMinus8 + 8 > CODECS[codec].max_depth) return OK;
    if (is_444 ? !CODECS[codec].has_444 : caps->eChromaFormat != cudaVideoChromaFormat_420) return OK;
    if (codec == cudaVideoCodec_AV1 && !standin_setting("STANDIN_AV1", 1)) return OK;
    caps->bIsSupported = 1;
    caps->nNumNVDECs = standin_setting("STANDIN_ENGINES", 7);
    caps->nOutputFormatMask = 1 << ((is_444 ? cudaVideoSurfaceFormat_YUV444 : cudaVideoSurfaceFormat_NV12) + deep);
    caps->nMinWidth = CODECS[codec].min_w;
    caps->nMinHeight = CODECS[codec].min_h;
    caps->nMaxWidth = caps->nMaxHeight = CODECS[codec].max_side;
    caps->nMaxMBCount = caps->nMaxWidth * caps->nMaxHeight / 256;
    /* Newer headers call this word bIsDecodeStatsSupported. */
    caps->reserved3[0] = standin_setting("STANDIN_STATS", 0) && (codec == cudaVideoCodec_H264 || codec == cudaVideoCodec_HEVC);
    return OK;
}

static bool size_fits(const CUVIDDECODECREATEINFO *info, int width, int height) {
    int limit = CODECS[info->CodecType].max_side;
    return width >= CODECS[info->CodecType].min_w && width <= (int)info->ulMaxWidth && (int)info->ulMaxWidth <= limit &&
           height >= CODECS[info->CodecType].min_h && height <= (int)info->ulMaxHeight && (int)info->ulMaxHeight <= limit;
}

int cuvidCreateDecoder(CUvideodecoder *handle, CUVIDDECODECREATEINFO *info) {
    NOTE("codec=%d coded=%lux%lu max=%lux%lu target=%lux%lu crop=%dx%d", info->CodecType, info->ulWidth, info->ulHeight,
         info->ulMaxWidth, info->ulMaxHeight, info->ulTargetWidth, info->ulTargetHeight,
         info->display_area.right, info->display_area.bottom);
    if (!standin_has_context()) return INVALID_CONTEXT;
    if (!known(info->CodecType) || !size_fits(info, info->ulWidth, info->ulHeight)) return INVALID_VALUE;
    static int made;
    if (getenv("STANDIN_EXIT_AT_DECODER") && ++made == atoi(getenv("STANDIN_EXIT_AT_DECODER"))) _exit(1);
    FILE *log = getenv("STANDIN_DECODER_LOG") ? fopen(getenv("STANDIN_DECODER_LOG"), "a") : NULL;
    if (log) {
        fprintf(log, "%d\n", getpid());
        fclose(log);
    }
    Decoder *d = *handle = calloc(1, sizeof *d);
    d->info = *info;
    return OK;
}

int cuvidReconfigureDecoder(CUvideodecoder handle, CUVIDRECONFIGUREDECODERINFO *change) {
    NOTE("coded=%ux%u target=%ux%u crop=%dx%d", change->ulWidth, change->ulHeight, change->ulTargetWidth,
         change->ulTargetHeight, change->display_area.right, change->display_area.bottom);
    CUVIDDECODECREATEINFO *info = &((Decoder *)handle)->info;
    if (!size_fits(info, change->ulWidth, change->ulHeight)) return INVALID_VALUE;
    info->ulNumDecodeSurfaces = change->ulNumDecodeSurfaces;
    info->ulWidth = change->ulWidth;
    info->ulHeight = change->ulHeight;
    info->ulTargetWidth = change->ulTargetWidth;
    info->ulTargetHeight = change->ulTargetHeight;
    memcpy(&info->display_area, &change->display_area, sizeof info->display_area);
    return OK;
}

static bool hits(const char *setting, CUvideodecoder handle) {
    int width = standin_setting(setting, 0);
    return width == -1 || width == (int)((Decoder *)handle)->info.ulWidth;
}

static sem_t free_engines;
static int picture_microseconds;

static void count_engines(void) {
    sem_init(&free_engines, 0, standin_setting("STANDIN_ENGINES", 7));
    picture_microseconds = standin_setting("STANDIN_PICTURE_MICROSECONDS", 0);
}

static void occupy_an_engine(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, count_engines);
    if (!picture_microseconds) return;
    while (sem_wait(&free_engines)) continue; /* a signal has interrupted it */
    usleep(picture_microseconds);
    sem_post(&free_engines);
}

int cuvidDecodePicture(CUvideodecoder handle, CUVIDPICPARAMS *params) {
    NOTE("slot=%d ref=%d", params->CurrPicIdx, params->ref_pic_flag);
    occupy_an_engine();
    if (standin_is_idle()) return OK;
    if (hits("STANDIN_CRASH_WIDTH", handle)) raise(SIGSEGV);
    while (hits("STANDIN_HANG_WIDTH", handle)) pause();
    if (standin_setting("STANDIN_DECODE_ERROR", 0)) return standin_setting("STANDIN_DECODE_ERROR", 0);
    Picture *picture;
    memcpy(&picture, &params->CodecSpecific.CodecReserved[PICTURE_HANDLE], sizeof picture);
    if (picture->surfaces_needed > (int)((Decoder *)handle)->info.ulNumDecodeSurfaces) return INVALID_VALUE;
    set_slot(&((Decoder *)handle)->slots[params->CurrPicIdx], picture);
    return OK;
}

int cuvidGetDecodeStatus(CUvideodecoder handle, int slot, CUVIDGETDECODESTATUS *status) {
    NOTE("slot=%d", slot);
    Picture *picture = ((Decoder *)handle)->slots[slot];
    bool damaged = picture && picture->frame && (picture->rejected || picture->frame->decode_error_flags);
    status->decodeStatus = damaged ? cuvidDecodeStatus_Error_Concealed : cuvidDecodeStatus_Success;
    return OK;
}

/* Writes one colour component to every `step`-th sample of `out`, cropped and scaled as the decoder
 * was configured. Scaling picks the nearest sample, so it shows the geometry but not NVDEC's pixels. */
static void render(const CUVIDDECODECREATEINFO *info, const AVFrame *frame, int plane, uint8_t *out, int pitch, int step) {
    const AVPixFmtDescriptor *pixel = av_pix_fmt_desc_get(frame->format);
    int bits = pixel->comp[0].depth, shift = plane ? pixel->log2_chroma_w : 0;
    int left = info->display_area.left >> shift, top = info->display_area.top >> shift;
    int crop_w = AV_CEIL_RSHIFT(info->display_area.right ? info->display_area.right : (int)info->ulWidth, shift) - left;
    int crop_h = AV_CEIL_RSHIFT(info->display_area.bottom ? info->display_area.bottom : (int)info->ulHeight, shift) - top;
    int out_w = AV_CEIL_RSHIFT((int)info->ulTargetWidth, shift), out_h = AV_CEIL_RSHIFT((int)info->ulTargetHeight, shift);
    int last_x = AV_CEIL_RSHIFT(frame->width, shift) - 1, last_y = AV_CEIL_RSHIFT(frame->height, shift) - 1;
    for (int y = 0; y < out_h; y++, out += pitch) {
        const uint8_t *row = frame->data[plane] + FFMIN(top + y * crop_h / out_h, last_y) * frame->linesize[plane];
        for (int x = 0; x < out_w; x++) {
            int source = FFMIN(left + (crop_w == out_w ? x : x * crop_w / out_w), last_x);
            if (bits == 8) out[x * step] = row[source];
            else ((uint16_t *)out)[x * step] = ((const uint16_t *)row)[source] << (16 - bits);
        }
    }
}

/* Decode statistics with the documented layout and made-up content: a block's vector is its (column, row). */
static void attach_stats(Decoder *d, void *request) {
    struct { unsigned size, reserved[31]; CUdeviceptr *where; } *reply = request;
    struct { uint32_t flags, blocks, bytes, reserved[5]; struct { uint8_t qp, type, reserved[2]; int16_t mv[4]; } block[]; } *stats;
    int columns = (d->info.ulWidth + 15) / 16, count = columns * ((d->info.ulHeight + 15) / 16);
    reply->size = sizeof *stats + count * sizeof *stats->block;
    stats = memset(d->stats = standin_alloc(reply->size), 0, reply->size);
    stats->flags = 1;
    stats->blocks = count;
    stats->bytes = count * sizeof *stats->block;
    for (int i = 0; i < count; i++) {
        stats->block[i].type = 1 << 1; /* inter, QP valid */
        stats->block[i].mv[0] = i % columns;
        stats->block[i].mv[1] = i / columns;
    }
    *reply->where = (CUdeviceptr)stats;
}

int cuvidMapVideoFrame64(CUvideodecoder handle, int slot, CUdeviceptr *surface, unsigned *pitch, CUVIDPROCPARAMS *params) {
    NOTE("slot=%d stream=%p", slot, (void *)params->output_stream);
    Decoder *d = handle;
    if (!standin_has_context()) return INVALID_CONTEXT;
    if (standin_is_idle()) { /* nothing reads it */
        *surface = (CUdeviceptr)d;
        *pitch = FFALIGN(d->info.ulTargetWidth, 512);
        return OK;
    }
    if (!d->slots[slot] || !d->slots[slot]->frame) return MAP_FAILED;
    const AVFrame *frame = d->slots[slot]->frame;
    const AVPixFmtDescriptor *pixel = av_pix_fmt_desc_get(frame->format);
    bool planar = d->info.ChromaFormat == cudaVideoChromaFormat_444;
    if (pixel->comp[0].depth != (int)d->info.bitDepthMinus8 + 8 || pixel->log2_chroma_h == planar) return MAP_FAILED;

    int sample = d->info.bitDepthMinus8 ? 2 : 1;
    *pitch = FFALIGN(d->info.ulTargetWidth * sample, 512);
    size_t plane = *pitch * FFALIGN(d->info.ulTargetHeight, 2);
    standin_free(d->surface);
    d->surface = standin_alloc(planar ? 3 * plane : plane + plane / 2);
    render(&d->info, frame, 0, d->surface, *pitch, 1);
    render(&d->info, frame, 1, d->surface + plane, *pitch, planar ? 1 : 2);
    render(&d->info, frame, 2, d->surface + plane + (planar ? plane : sample), *pitch, planar ? 1 : 2);
    if (params->Reserved2[0]) attach_stats(d, params->Reserved2[0]); /* pCuvidProcExt in newer headers */
    *surface = (CUdeviceptr)d->surface;
    return OK;
}

int cuvidUnmapVideoFrame64(CUvideodecoder handle, CUdeviceptr surface) {
    Decoder *d = handle;
    standin_free(d->surface);
    standin_free(d->stats);
    d->surface = d->stats = NULL;
    return OK;
}

int cuvidDestroyDecoder(CUvideodecoder handle) {
    NOTE("%p", handle);
    cuvidUnmapVideoFrame64(handle, 0);
    for (int i = 0; i < SLOTS; i++) set_slot(&((Decoder *)handle)->slots[i], NULL);
    free(handle);
    return OK;
}

int cuvidCtxLockCreate(CUvideoctxlock *lock, CUcontext context) { *lock = (CUvideoctxlock)context; return OK; }

/* Looked up by the wheel, with nothing to do here. */
#define STUB(name, result) int name(void) { return result; }
STUB(cuvidCtxLock, OK)
STUB(cuvidCtxUnlock, OK)
STUB(cuvidCtxLockDestroy, OK)
STUB(cuvidCreateVideoSource, NOT_SUPPORTED)
STUB(cuvidCreateVideoSourceW, NOT_SUPPORTED)
STUB(cuvidDestroyVideoSource, NOT_SUPPORTED)
STUB(cuvidSetVideoSourceState, NOT_SUPPORTED)
STUB(cuvidGetVideoSourceState, NOT_SUPPORTED)
STUB(cuvidGetSourceVideoFormat, NOT_SUPPORTED)
STUB(cuvidGetSourceAudioFormat, NOT_SUPPORTED)
